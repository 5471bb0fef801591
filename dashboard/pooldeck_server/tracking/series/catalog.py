"""Sorts the metric names that a page chooses from. Live pages ask again and again, so wide runs' names are cached."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pooldeck_server.core.database import consistent_read
from pooldeck_server.tracking.runs.models import Attempt
from pooldeck_server.tracking.series import selectors
from pooldeck_server.tracking.series.packs import reading

CACHED_FROM_NAMES = 5000
# Lowering each name first is five times as fast as re.IGNORECASE.
_COUNTER = re.compile("epoch|token|step|sample|iter|flop")
_DIGITS = re.compile(r"([0-9]{1,18})")


@dataclass(frozen=True)
class Catalog:
    names: frozenset[str]
    ordered: tuple[str, ...]
    # These names sound like counters, and so are likely horizontal axes.
    counters: tuple[str, ...]


def natural_order(name: str) -> list[Any]:
    """Return a sort key that puts layer2 before layer10."""
    parts: list[Any] = _DIGITS.split(name.casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts


# Within one snapshot no list can vanish, which would leave a partial catalog in the cache.
@consistent_read()
def of_runs(run_ids: Collection[int]) -> Catalog:
    return _catalog(*selectors.stored_names(run_ids))


def of_attempt(attempt: Attempt | None) -> Catalog:
    return _catalog(selectors.metric_names_of(attempt) if attempt else [], [])


def _catalog(names: list[str], digests: list[str]) -> Catalog:
    build = _build_once if digests or len(names) > CACHED_FROM_NAMES else _build
    return build(frozenset(names), frozenset(digests))


def _build(unpacked: frozenset[str], digests: frozenset[str]) -> Catalog:
    names = unpacked.union(reading.names_in_lists(digests))
    ordered = tuple(sorted(sorted(names), key=natural_order))
    return Catalog(names, ordered, tuple(name for name in ordered if _COUNTER.search(name.lower())))


# A digest is a hash of its list's names, so an entry never goes stale.
_build_once = functools.lru_cache(maxsize=4)(_build)
