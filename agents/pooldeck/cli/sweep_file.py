"""Reads a sweep file, and says on which line anything is wrong."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from pooldeck.environments.reading.text import Unreadable, read_text
from pooldeck.protocol import limits
from pooldeck.protocol.sweeps import BadSweep, Config


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        if len(set(names)) < len(names):
            key = [key for key, _ in node.value if names.count(key.value) > 1][1]
            raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-4 for text. W&B reads it as a number, and a date as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+\Z"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _line_of(node: Any, path: tuple[Any, ...]) -> int | None:
    line = None
    for part in path:
        if isinstance(node, yaml.SequenceNode):
            key = node = node.value[part]
        else:
            pairs = node.value if isinstance(node, yaml.MappingNode) else []
            key, node = next((pair for pair in pairs if str(pair[0].value).lower() == str(part).lower()), (None, None))
        line = key.start_mark.line + 1 if key else line
    return line


def _as_json(given: Any) -> Any:
    """YAML's aliases can make a small file stand for a huge value, so the encoding is stopped at a limit."""
    pieces, size = [], 0
    for piece in json.JSONEncoder(allow_nan=False).iterencode(given):
        pieces.append(piece)
        if (size := size + len(piece)) > limits.MIB:
            raise ValueError("it holds over 1 MB of values")
    return json.loads("".join(pieces))


def read(path: Path, notify: Callable[[str], None]) -> tuple[Any, Config]:
    """Return the file's content as JSON values, and checked."""
    text = read_text(path)
    try:
        given, root = _as_json(yaml.load(text, _Loader)), yaml.compose(text, _Loader)
        config = Config(given)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise Unreadable(path, line, f"{error.problem}. Mend the YAML there, and indent with spaces.") from None
    except BadSweep as error:
        raise Unreadable(path, _line_of(root, error.path), str(error)) from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise Unreadable(path, None, f"this is no sweep file: {str(error).splitlines()[0]}.") from None
    for key in config.ignored:
        notify(f"{path}, line {_line_of(root, key)}: `{'.'.join(key)}` is not supported, and has no effect.")
    return given, config
