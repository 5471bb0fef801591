"""Converts users' values to the numbers and JSON that are stored. It handles NumPy and torch without importing them."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import itertools
import json
import math
import operator
import os
import sys
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any, Callable, Iterable, Iterator

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits
from pooldeck.protocol.masking import MASK
from pooldeck.protocol.names import one_line
from pooldeck.protocol.params import flattened
from pooldeck.protocol.records import storable
from pooldeck.protocol.secret_names import is_secret_name
from pooldeck.sdk import secrets
from pooldeck.sdk.media.kinds import as_media
from pooldeck.sdk.notices import warn_once

_OBJECT_CHARS = 500
_LIST_ITEMS = 10_000
_UNREADABLE = "[unreadable]"
# Names that are already checked, so that a training loop pays for each check only once.
_good_names: set[str] = set()


def metrics_of(given: Mapping[Any, Any], media: dict[str, Any], prefix: str = "", depth: int = 1) -> dict[str, float]:
    """Flatten metrics, joining nested names with slashes, and put text and other media into `media`.

    A bad value gets one warning, and the rest is kept.
    """
    found: dict[str, float] = {}
    for key, value in given.items():
        name = f"{prefix}{key}"
        if type(value) is not float:
            if isinstance(value, Mapping) and depth < limits.NESTING:
                found.update(metrics_of(value, media, f"{name}/", depth + 1))
                continue
            if type(value) is not int and (other := as_media(value)):
                media[name] = other
                continue
            value = _number(name, value)
        if value is not None and (name in _good_names or (name := _checked_name(name))):
            found[name] = value
    return found


def _number(name: str, value: Any) -> float | None:
    try:
        if not isinstance(value, (str, bytes)):
            return float(value.item() if hasattr(value, "item") else value)
    except Exception:  # Each library raises its own error for "more than one element".
        pass
    if isinstance(value, Mapping):
        problem = f"is nested more than {limits.NESTING} deep"
    else:
        problem = f"is not a single number but {type(value).__name__}"
    advice = "Say what it is, as with `pooldeck.Histogram(values)` or `pooldeck.Image(array)`."
    warn_once(f"{name[:80]!r} {problem}, so it is left out. {advice}", about=f"metric {name[:80]}")
    return None


def _checked_name(name: str) -> str:
    if not 0 < len(name) <= limits.METRIC_NAME_CHARS:
        warn_once(f"The metric {name[:80]!r} is left out: a name has 1 to {limits.METRIC_NAME_CHARS} characters.")
        return ""
    if storable(name) == name and len(_good_names) < limits.METRIC_NAMES:
        _good_names.add(name)
    return storable(name)


def step_of(given: Any) -> int | None:
    """Convert a step to an int. If it is not a valid step, warn and return None."""
    try:
        number = given.item() if hasattr(given, "item") else given
        step = int(number) if isinstance(number, float) and number.is_integer() else operator.index(number)
        if abs(step) <= limits.INTEGER:
            return step
    except Exception:
        pass
    warn_once(f"The step {given!r:.40} is not a whole number within ±2⁵³, so the next step is used.", about="step")
    return None


def params_of(given: Any) -> dict[str, Any]:
    fields = _fields_of(given)
    if fields is None:
        raise PooldeckError(f"Parameters are a dict, a dataclass or an argparse namespace, not {type(given).__name__}.")
    # Read all values before masking any, since one may contain a secret that a later one names.
    read = [(key, _plain(item, key, 1, [limits.PARAMS_BYTES // 2])) for key, item in fields]
    kept, count, size_bytes = {}, 0, 0
    for key, item in read:
        name, value = _masked(key), _masked(item)
        more_count, more_bytes = len(list(flattened({name: value}))), len(json.dumps({name: value}))
        if count + more_count <= limits.PARAMS and size_bytes + more_bytes <= limits.PARAMS_BYTES:
            kept[name], count, size_bytes = value, count + more_count, size_bytes + more_bytes
        else:
            limit = f"{limits.PARAMS:,} values and {limits.PARAMS_BYTES // limits.MIB} MB"
            warn_once(f"The parameter {name[:80]!r} is left out: a run's parameters hold up to {limit}.", "params")
    return kept


class _Description(str):
    """The `str()` of an object. It is shortened only after masking, so that half a secret cannot remain."""


def _masked(value: Any) -> Any:
    if isinstance(value, str):
        return storable(secrets.masked(str(value)))[: _OBJECT_CHARS if isinstance(value, _Description) else None]
    if isinstance(value, dict):
        return {_masked(key): _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    return MASK if type(value) is int and str(value) in secrets.masker.values else value


def _plain(value: Any, name: str, depth: int, budget: list[int]) -> Any:
    """Convert a value to JSON types. `budget` limits the values visited, in case a structure contains itself."""
    budget[0] -= 1
    try:
        return _converted(value.value if isinstance(value, enum.Enum) else value, name, depth, budget)
    except Exception as error:  # The value's own code has raised.
        return _unreadable(name, error)


def _converted(value: Any, name: str, depth: int, budget: list[int]) -> Any:
    if isinstance(value, (str, bytes)) and value is not _UNREADABLE and secrets.masker.learn(name, os.fsdecode(value)):
        return MASK
    if type(value) is int and "pass" in name.lower() and is_secret_name(name):
        return MASK
    if value is None or isinstance(value, bool) or (isinstance(value, int) and value.bit_length() < 1024):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, (str, bytes, os.PathLike)):
        return str(os.fsdecode(value))
    if depth >= limits.NESTING or budget[0] < 0:
        warn_once(f"Parameters are cut off where they nest over {limits.NESTING} deep, or hold themselves.")
        return "…"
    if (fields := _fields_of(value)) is not None:
        return {key: _plain(item, key, depth + 1, budget) for key, item in fields}
    if isinstance(value, (Sequence, Set)):
        items = itertools.islice(_items_of(value, name), limits.PARAMS_BYTES // 2)
        return [_plain(item, name, depth + 1, budget) for item in items]
    if _has(value, "tolist") and not isinstance(value, type) and math.prod(getattr(value, "shape", ())) <= _LIST_ITEMS:
        return _plain(value.tolist(), name, depth + 1, budget)
    return _Description(f"{value.__module__}.{value.__qualname__}" if _has(value, "__qualname__") else str(value))


def _fields_of(value: Any) -> Iterable[tuple[str, Any]] | None:
    if isinstance(value, Mapping):
        keys = list(value)
        return zip(map(_text_of, keys), _each(value, keys, operator.getitem))
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return _fields_of(vars(value))
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(type(value)):
        keys = [field.name for field in dataclasses.fields(type(value))]
        return zip(keys, _each(value, keys, lambda owner, key: getattr(owner, key, None)))
    # These cover named tuples, Pydantic's models, and the configurations of Transformers and others.
    for method in ("_asdict", "model_dump", "to_dict"):
        if _has(value, method):
            try:
                return _fields_of(dict(getattr(value, method)()))
            except Exception as error:
                # One bad value fails the whole call, and the attributes still have the others.
                public = {key: item for key, item in getattr(value, "__dict__", {}).items() if key[:1] != "_"}
                if not public:
                    raise
                warn_once(
                    f"`{type(value).__name__}.{method}` raised {type(error).__name__}, so its attributes are used."
                )
                return public.items()
    return None


def _items_of(value: Sequence[Any] | Set[Any], name: str) -> Iterable[Any]:
    if isinstance(value, Set):
        return sorted(value, key=_text_of)
    return _each(value, range(len(value)), operator.getitem, name)


def _each(owner: Any, keys: Iterable[Any], read: Callable[[Any, Any], Any], name: str = "") -> Iterator[Any]:
    """Read the values one by one, so that one which raises does not lose the others."""
    unresolved = None
    for key in keys:
        try:
            item = read(owner, key)
        except Exception as error:
            omegaconf = sys.modules.get("omegaconf")
            if omegaconf and omegaconf.OmegaConf.is_config(owner):
                # Keep the value as it was written: `???`, or an interpolation that does not resolve.
                unresolved = unresolved or omegaconf.OmegaConf.to_container(owner, resolve=False)
                item = unresolved[key]
            else:
                item = _unreadable(name or _text_of(key), error)
        yield item


def _unreadable(name: str, error: Exception) -> str:
    warn_once(f"Reading the parameter {name[:80]!r} raised {type(error).__name__}, so it is stored as {_UNREADABLE}.")
    return _UNREADABLE


def _has(value: Any, attribute: str) -> bool:
    """Do `hasattr` safely. A `__getattr__` that looks in a dict may raise KeyError, which `hasattr` lets through."""
    try:
        return getattr(value, attribute) is not None
    except Exception:
        return False


def _text_of(value: Any) -> str:
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__}>"


def title_of(given: object) -> str:
    title = one_line(secrets.masked(str(given)))
    if len(title) > limits.TITLE_CHARS:
        warn_once(f"The name {title[:40]!r}… is cut to {limits.TITLE_CHARS} characters.")
    return title[: limits.TITLE_CHARS].strip()


def notes_of(given: object) -> str:
    notes = secrets.masked(str(given))
    if len(notes) > limits.NOTES_CHARS:
        warn_once(f"The notes are cut to {limits.NOTES_CHARS:,} characters. Use `log_file` for more.")
    return notes[: limits.NOTES_CHARS]


def tags_of(given: Any) -> list[str]:
    tags = [one_line(secrets.masked(str(tag))) for tag in ([given] if isinstance(given, (str, int)) else given)]
    kept = [tag for tag in tags if 0 < len(tag) <= limits.TAG_CHARS][: limits.TAGS]
    if kept != tags:
        warn_once(f"Some tags are left out: a run has up to {limits.TAGS}, of 1 to {limits.TAG_CHARS} characters.")
    return kept
