"""Masks secrets in recorded text. It finds them by known value, by token format, and by the name before them."""

from __future__ import annotations

import html
import json
import os
import re
import shlex
from typing import Iterable, Mapping, Sequence
from urllib.parse import quote, quote_plus

from pooldeck.protocol.limits import MIN_SECRET_CHARS
from pooldeck.protocol.secret_names import (
    SECRETS_VARIABLE,
    is_secret,
    is_secret_name,
    is_secret_variable,
    is_vocabulary_word,
)

MASK = "[secret]"
MAX_VALUES = 1000
# A shorter word or number is too common in ordinary text, so it is masked only where it follows its name.
_MIN_WORD_CHARS = 8
_MIN_START_CHARS = 4

_COLOUR = re.compile(r"\x1b\[[0-9;:]*m")
_PREFIXES = ("pd[ujnstrl]_", "hf_", "gh[pousr]_", "github_pat_", "glpat-", "sk-", "xox[abprs]-", "wandb_v1_")
_TOKEN_FORMATS = re.compile(
    r"(?<![A-Za-z0-9])(?:pd[ujnstrl]_\w{40,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{35}|wandb_v1_\w{30,}"
    r"|sk-(?:[A-Za-z0-9]{20}|(?:proj|svcacct|admin|ant-[a-z]+\d\d|or-v1|lf)-[\w-]{32}|[\w-]{0,20}?[A-Za-z0-9]{32})[\w-]*)"
    r"|(?<=Bearer )(?![a-z-]{16,23}(?![\w.~+/=-]))[\w.~+/=-]{16,}"
    r"|(?<=Authorization: Basic )[A-Za-z0-9+/=]{8,}"
    r"|(?<=wandb login )[0-9a-f]{40}"
    r"|(?<=://)[^\s/:@]{0,200}:(?!\$[A-Z{])[^\s/@]{1,500}(?=@(?!sha256:))"
)
# These hints are much faster to search for than the full patterns, and most output has none.
_TOKEN_HINTS = re.compile(r"_(?:(?<=pd._)|(?<=hf_)|(?<=gh._)|(?<=_pat_)|(?<=_v1_))")
_TOKEN_WORDS = ("sk-", "glpat-", "xox", "AKIA", "ASIA", "AIza", "Bearer ", "Basic ", "wandb login", "@")
_NAME_WORDS = ("secret", "passw", "passphrase", "key", "token", "credential", "authorization")
_UNFINISHED_TOKEN = re.compile(rf"(?<![A-Za-z0-9])(?:{'|'.join(_PREFIXES)})[\w-]{{1,200}}$")

KEY_START = "PRIVATE KEY-----"
_KEY_BODY = re.compile(r"(?<=PRIVATE KEY-----)(?:(?:\s|\\[nr])+[-+]?[A-Za-z0-9+/=]{4,}(?![^\s\\\"']))+")
_KEY_LINE = re.compile(r"(\\[nr])|[A-Za-z0-9+/=]+")

_NAME_ENDS = "secrets?|password|passwd|passphrase|key|token|credentials?|authorization"
_BEFORE_VALUE = re.compile(rf"""({_NAME_ENDS})(\\?["']?[ ]{{0,3}}[:=][ ]{{0,3}}|[ ])""", re.IGNORECASE)
_QUOTED = re.compile(r"""b?(\\?["'])(?P<value>[^\s"',)][^\n]{3,500}?)(?<!\\)\1""")
_BARE = re.compile(r"(?P<value>[\w+/=.!@#$%*^~?\\-]{6,500})(?![\w+/=.!@#$%*^~?\\(\[-])")
_NAME_START = re.compile(r"[\w-]{0,60}$")
_SHELL_NAME = re.compile(
    rf"(?<![\w.-])(?:([\w.-]{{0,60}}(?:{_NAME_ENDS}))=|(--?[\w.-]{{0,60}}(?:{_NAME_ENDS}))(?:\s|\\\n)+)", re.I
)
_SHELL_WORD = re.compile(
    r"""\$\([^)]{0,500}\)|`[^`]{0,500}`|'[^']{0,5000}'|"(?:[^"\\]|\\.){0,5000}"|(?:\\.|[^\s;&|<>()'"\\])+(?:[('"](?=\S))?"""
)
_SCRIPT_FLAG = re.compile(r"-[a-z]{0,3}c|--command")


class Masker:
    """Replaces secrets in text with MASK. `values` are known secrets, such as a project's."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values: dict[str, None] = {}
        self._forms: set[str] = set()
        for value in values:
            self.add(value)

    def add(self, value: str) -> None:
        """Mask this value from now on. Each of its lines is matched separately, because programs indent them."""
        if value not in self.values and len(self.values) < MAX_VALUES:
            self.values[value] = None
            lines = (line.strip() for line in value.splitlines())
            self._forms |= {form for line in lines if len(line) >= MIN_SECRET_CHARS for form in _printed_forms(line)}

    def learn(self, name: str, value: str) -> bool:
        """Return whether the name marks the value as a secret. If so, mask the value elsewhere too."""
        if not is_secret(name, value):
            return False
        self._add_guess(name, value.strip())
        return True

    def learn_variables(self, variables: Mapping[str, str]) -> None:
        of_project = variables.get(SECRETS_VARIABLE, "").split()
        for name, value in variables.items():
            if name in of_project:
                self.add(value)
            elif name != SECRETS_VARIABLE and is_secret_variable(name, value):
                self._add_guess(name, value.strip())

    def _add_guess(self, name: str, value: str) -> None:
        is_word = len(value) < _MIN_WORD_CHARS and (value.isalpha() or value.isdigit())
        # GOOGLE_APPLICATION_CREDENTIALS names a file. An AWS key may start with a slash too, so the file must exist.
        is_file = value.startswith("/") and os.path.exists(value)  # noqa: PTH110 (it never raises)
        if len(value) >= MIN_SECRET_CHARS and not (is_word or is_file or is_vocabulary_word(name, value)):
            self.add(value)

    def text(self, text: str) -> str:
        """Mask the secrets in a text. The result has the same number of lines."""
        if "\x1b" in text:
            # A colour code may split a secret, so a line that contains a secret loses its colours.
            plain = _COLOUR.sub("", text)
            if (masked := self._plain_text(plain)) == plain:
                return text
            rows = zip(text.split("\n"), plain.split("\n"), masked.split("\n"))
            return "\n".join(coloured if before == after else after for coloured, before, after in rows)
        return self._plain_text(text)

    def _plain_text(self, text: str) -> str:
        text = self.code(text)
        lowered = text.lower()
        return _masked_assignments(text) if any(word in lowered for word in _NAME_WORDS) else text

    def code(self, text: str) -> str:
        """Mask source code. Names are not used as evidence, so that the program still runs afterwards."""
        # Copy the set, since another thread may add to it.
        if present := [form for form in tuple(self._forms) if form in text]:
            # The longest come first, in case one begins with another.
            present.sort(key=len, reverse=True)
            text = re.sub("|".join([*map(_pattern_of, present), re.escape(MASK)]), MASK, text)
        if any(word in text for word in _TOKEN_WORDS) or _TOKEN_HINTS.search(text):
            text = _TOKEN_FORMATS.sub(MASK, text)
        if KEY_START in text:
            text = _KEY_BODY.sub(lambda body: _KEY_LINE.sub(lambda line: line[1] or MASK, body[0]), text)
        return text

    def unfinished(self, text: str) -> str:
        """Mask a line that is still being written, and cut off an ending that may be the start of a secret."""
        text = self.text(text)
        end = found.start() if (found := _UNFINISHED_TOKEN.search(text, max(0, len(text) - 220))) else len(text)
        for form in tuple(self._forms):
            start = form[:_MIN_START_CHARS]
            place = text.find(start, max(0, len(text) - len(form)))
            while place >= 0 and not form.startswith(text[place:]):
                place = text.find(start, place + 1)
            end = end if place < 0 else min(end, place)
        return text[:end]

    def command(self, words: Sequence[str]) -> list[str]:
        """Mask a command's arguments, and remember the secrets found in them."""
        pairs = zip(["", *words], words)
        return [self.text(word) for word in [self._argument(before, word) for before, word in pairs]]

    def _argument(self, before: str, word: str) -> str:
        if _SCRIPT_FLAG.fullmatch(before):
            return self._script(word)
        if re.fullmatch(r"--?(?!no[-_])[\w.-]+", before) and not word.startswith("--") and self.learn(before, word):
            return MASK
        name, equals, value = word.partition("=")
        if equals and not any(map(str.isspace, name)) and self.learn(name, value):
            return f"{name}={MASK}"
        return self._script(word)

    def _script(self, script: str) -> str:
        """Mask shell text, such as the argument of `sh -c`, which may contain whole commands."""
        pieces, done, read = [], 0, 0
        for named in _SHELL_NAME.finditer(script):
            name = named[1] or named[2]
            is_switch = named[2] and (name.startswith("--no-") or script.startswith("--", named.end()))
            if named.start() < read or is_switch or not is_secret_name(name):
                continue
            if not (found := _SHELL_WORD.match(script, named.end())):
                continue
            word, read = found[0], found.end()
            mark = word[0] if word[0] in "'\"" else ""
            # A call or a subscript, as in `python -c "login(token=os.environ['KEY'])"`, is code and not a value.
            is_code = not mark and word.endswith(("(", "['", '["'))
            word = word if mark else word.rstrip("'\"")
            if not is_code and self.learn(name, word[1:-1] if mark else re.sub(r"\\(.)", r"\1", word)):
                pieces += [script[done : found.start()], mark, MASK, mark]
                done = found.start() + len(word)
        return "".join([*pieces, script[done:]])


def _printed_forms(value: str) -> set[str]:
    """Return the ways a value may be printed: escaped once or twice by repr or JSON, or for a shell, HTML or a URL."""

    def escaped(text: str) -> set[str]:
        # A quote in front makes `repr` escape the other kind of quote.
        literals = (repr(text), ascii(text), json.dumps(text), json.dumps(text, ensure_ascii=False))
        return {text, repr(f'"{text}')[2:-1], *(literal[1:-1] for literal in literals)}

    data = value.encode(errors="replace")
    quoted = shlex.quote(value)[1:-1] if "'" in value else value
    others = {
        repr(data)[2:-1],
        quoted,
        html.escape(value),
        html.escape(value, quote=False),
        quote(data),
        quote_plus(data),
    }
    return {twice for once in escaped(value) for twice in escaped(once)} | others


def _pattern_of(form: str) -> str:
    """Return the regex for a secret. One of only digits does not match inside a longer number."""
    return rf"(?<!\d)(?<!\d\.){form}(?!\d)" if form.isdigit() else re.escape(form)


def _masked_assignments(text: str) -> str:
    pieces, done = [], 0
    for lead in _BEFORE_VALUE.finditer(text):
        is_flag = lead[2] == " "
        if lead.start() < done or (is_flag and "--" not in text[max(0, lead.start() - 60) : lead.start()]):
            continue
        if not (found := _QUOTED.match(text, lead.end()) or _BARE.match(text, lead.end())):
            continue
        start = _NAME_START.search(text[max(0, lead.start() - 60) : lead.start()])
        name, value = (start[0] if start else "") + lead[1], found["value"]
        if is_flag and (not name.startswith("--") or name.startswith("--no-") or value.startswith("--")):
            continue
        # Without quotes or a digit, it is more likely code, such as `password = args.password`.
        looks_literal = found.re is _QUOTED or (any(map(str.isdigit, value)) and any(map(str.isalpha, value)))
        if looks_literal and is_secret(name, value) and not is_vocabulary_word(name, value):
            pieces += [text[done : found.start("value")], MASK]
            done = found.end("value")
    return "".join([*pieces, text[done:]])
