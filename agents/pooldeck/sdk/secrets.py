"""Keeps secrets out of what is recorded: by the name that they stand under, by their shape, and by their value."""

from __future__ import annotations

import os
import re
from typing import Match

from pooldeck.protocol.limits import LOG_LINE_CHARS

MASK = "[secret]"
# A shorter value would also be found inside ordinary words and numbers.
_SHORTEST_VALUE = 8

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_SECRET_NAME = re.compile(
    r"(?:secret|password|passwd|passphrase|apikey)$|(?:^|_)(?:secrets|credentials?|authorization|token"
    r"|(?:api|access|secret|private|auth|account|license|wandb|openai)_key)$"
)
# In a language model, a token is no secret.
_TEXT_TOKEN = re.compile(
    r"(?:^|_)(?:[be]o[st]|pad|unk|sep|cls|mask|start|stop|end|next|last|image|video|audio|per)_token$"
)
_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:pd[ujnstr]_\w{40,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|sk-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{35})"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
    r"|(?<=://)[^\s/:@]{0,200}:[^\s/@]{1,500}(?=@)"
    r"|(?<=PRIVATE KEY-----)(?:\s+[-+ ]?[A-Za-z0-9+/=]{16,})+"
)
_ASSIGNMENT = re.compile(
    r"""((?:secret|password|passwd|key|token)["']?[ ]{0,3}[:=][ ]{0,3})"""
    r"""(?:(["'])([^"'\s]{4,})\2|([\w+/=.!@#$%-]{6,}))""",
    re.IGNORECASE,
)
_NAME_END = re.compile(r"[\w-]{0,60}$")
_HINTS = ("secret", "passw", "key", "token")

_known_values: list[str] = []


def is_secret_name(name: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", _WORD_START.sub("_", name).lower()).strip("_")
    return bool(_SECRET_NAME.search(words)) and not _TEXT_TOKEN.search(words)


def learn(value: str) -> None:
    """From now on, leave this value out wherever it appears."""
    if len(value) >= _SHORTEST_VALUE and value not in _known_values and not _is_path(value):
        _known_values.append(value)
        _known_values.sort(key=len, reverse=True)


def _is_path(value: str) -> bool:
    """As in GOOGLE_APPLICATION_CREDENTIALS. An AWS key may start with a slash too, so the file must exist."""
    return value.startswith("/") and os.path.exists(value)  # noqa: PTH110 (it never raises)


def learn_environment() -> None:
    of_project = os.environ.get("POOLDECK_SECRETS", "").split()
    for name, value in os.environ.items():
        if name in of_project or is_secret_name(name) or name.upper().endswith("_KEY"):
            learn(value.strip())


def masked(text: str) -> str:
    for value in _known_values:
        text = text.replace(value, MASK)
    text = _SHAPES.sub(MASK, text)
    lowered = text.lower()
    return _ASSIGNMENT.sub(_masked_assignment, text) if any(hint in lowered for hint in _HINTS) else text


def masked_command(words: list[str]) -> list[str]:
    result = []
    for before, word in zip(["", *words], words):
        name, equals, value = word.partition("=")
        if before.startswith("--") and "=" not in before and is_secret_name(before) and not word.startswith("--"):
            learn(word)
            word = MASK
        elif equals and value and is_secret_name(name):
            learn(value)
            word = f"{name}={MASK}"
        result.append(masked(word))
    return result


def _masked_assignment(found: Match[str]) -> str:
    lead, quote, quoted, bare = found.groups()
    start = _NAME_END.search(found.string[max(0, found.start() - 60) : found.start()])
    name = (start[0] if start else "") + lead
    # Without quotes or a digit, it is more likely code, such as `password = args.password`.
    looks_literal = quoted or (any(map(str.isdigit, bare)) and any(map(str.isalpha, bare)))
    return f"{lead}{quote or ''}{MASK}{quote or ''}" if looks_literal and is_secret_name(name) else found[0]


def masked_lines(lines: list[str]) -> list[str]:
    """None grows past the limit of a line, although a mask may be longer than what it hides."""
    return [line[:LOG_LINE_CHARS] for line in masked("\n".join(lines)).split("\n")]
