"""Checked conversion of JSON to dataclasses.

Unknown keys are ignored and missing ones take their defaults, so either end may be the newer one.
"""

import dataclasses
import functools
import json
import math
import re
from typing import Any, Dict, Type, TypeVar, Union, get_args, get_origin, get_type_hints

from pooldeck.protocol import limits

T = TypeVar("T")
Facts = Dict[str, Union[str, float, int, bool, None]]

# NUL and lone surrogates, which databases refuse.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_hints = functools.lru_cache(maxsize=None)(get_type_hints)


class Malformed(ValueError):
    """Input that no retry can mend."""


def parse_object(text: Union[str, bytes]) -> Dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise Malformed("not a JSON object")
    return value


def storable(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def load(kind: Type[T], value: Any) -> T:
    return _load(kind, value, getattr(kind, "__name__", "value"))


def _load(kind: Any, value: Any, where: str) -> Any:
    if kind is Any:
        return value
    if kind is type(value):
        return _bounded(value, where)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Union:
        return _load_any_of(arguments, value, where)
    if origin is list and isinstance(value, list):
        return [_load(arguments[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {_load(str, key, where): _load(arguments[1], item, where) for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _load_fields(kind, value, where)
    if kind is float and type(value) is int:
        return _bounded(value, where)
    raise Malformed(f"{where} has the wrong type")


def _load_any_of(kinds: Any, value: Any, where: str) -> Any:
    if type(value) in kinds:
        return _bounded(value, where)
    return _load(kinds[0], value, where)


def _load_fields(kind: Any, value: Dict[str, Any], where: str) -> Any:
    fields = {name: _load(hint, value[name], f"{where}.{name}") for name, hint in _hints(kind).items() if name in value}
    try:
        return kind(**fields)
    except TypeError:
        raise Malformed(f"{where} lacks a required key") from None


def _bounded(value: Any, where: str) -> Any:
    if isinstance(value, str):
        if len(value) > limits.TEXT_CHARS:
            raise Malformed(f"{where} is longer than {limits.TEXT_CHARS} characters")
        return storable(value)
    if isinstance(value, int) and abs(value) > limits.INTEGER:
        raise Malformed(f"{where} is out of range")
    if isinstance(value, float) and not math.isfinite(value):
        raise Malformed(f"{where} is not finite")
    return value
