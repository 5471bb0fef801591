"""Names of projects, pools and nodes, which stand in URLs, commands and paths."""

import re

from pooldeck.errors import PooldeckError

NAME_CHARS = 63
NAME_PATTERN = r"[a-z0-9][a-z0-9._-]*"


def clean_name(text: str, kind: str) -> str:
    name = text.strip().lower()
    if len(name) > NAME_CHARS or not re.fullmatch(NAME_PATTERN, name):
        raise PooldeckError(
            f"{text[:80]!r} is no {kind} name. Use up to {NAME_CHARS} letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit."
        )
    return name
