import json
from pathlib import Path

from pooldeck.environments.credentials import scrub
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import FILE_BYTES
from pooldeck.protocol.units import format_bytes


class Unreadable(PooldeckError):
    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        place = f"{path}, line {line}" if line else path
        super().__init__(scrub(f"{place}: {cause}"))


def read_text(path: Path, most_bytes: int = FILE_BYTES) -> str:
    """Read a file of limited size. It may be UTF-16, which is what `pip freeze >` writes in PowerShell."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise Unreadable(path, None, f"{error.strerror}. Check its name and permissions.") from None
    if len(data) > most_bytes:
        raise Unreadable(path, None, f"it is over {format_bytes(most_bytes)}. Name only the packages that you need.")
    # Text that is copied from a web page may have no-break spaces.
    lines = data.decode(json.detect_encoding(data), "replace").replace("\xa0", " ").splitlines()
    if lines and lines[0].startswith("```"):
        raise Unreadable(path, 1, "this is a Markdown fence. Remove the lines with ``` from the top and the end.")
    return "\n".join(lines) + "\n"


def quote_for_error(text: object) -> str:
    """Quote a value for an error. Credentials go first, since cutting could part a password from its `@`."""
    return repr(scrub(str(text))[:120])


def line_of(text: str, sought: str) -> int | None:
    return text.count("\n", 0, at) + 1 if (at := text.find(sought)) >= 0 else None
