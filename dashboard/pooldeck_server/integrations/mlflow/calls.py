"""A request of MLflow's client, and the pieces that many of its messages share."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from pooldeck_server.core.errors import Refused
from pooldeck_server.integrations.mlflow.models import KEY_CHARS
from pooldeck_server.integrations.trackers.requests import field
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project

T = TypeVar("T")
Json = dict[str, Any]

VALUE_CHARS = 8000
PAGE_SIZE, MAX_PAGE_SIZE = 1000, 50_000
ALREADY_EXISTS = "RESOURCE_ALREADY_EXISTS"


@dataclass(frozen=True)
class Call:
    caller: Caller
    project: Project
    # This has the body's fields, the query's, and those in the path.
    given: Json

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        return field(self.given, name, kind, default)

    def texts(self, name: str) -> list[str]:
        return [field({name: one}, name, str) for one in self.get(name, list, [])]

    def pairs(self, name: str) -> dict[str, str]:
        return dict(map(pair_of, self.get(name, list, [])))

    def page(self, items: Sequence[T], default_size: int = PAGE_SIZE) -> tuple[Sequence[T], Json]:
        """Return the items that were asked for, and the field that leads to the rest."""
        size, start = (
            self.get("max_results", int, default_size),
            field({"page_token": self.given.get("page_token") or 0}, "page_token", int),
        )
        if not 0 < size <= MAX_PAGE_SIZE or start < 0:
            raise Refused(f"Invalid value for parameter 'max_results': give 1 to {MAX_PAGE_SIZE:,}.")
        return items[start : start + size], {"next_page_token": str(start + size)} if start + size < len(items) else {}


def key_of(given: Any) -> str:
    if not re.fullmatch(rf"[^\x00-\x1f]{{1,{KEY_CHARS}}}", key := field(given, "key", str)):
        raise Refused(f"Invalid value for parameter 'key': give 1 to {KEY_CHARS} characters on one line.")
    return key


def pair_of(given: Any) -> tuple[str, str]:
    if len(value := field(given, "value", str, "")) > VALUE_CHARS:
        raise Refused(f"Invalid value for parameter 'value': it has over {VALUE_CHARS:,} characters.")
    return key_of(given), value


def as_pairs(values: Mapping[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in values.items()]


def as_ms(moment: datetime | None) -> int | None:
    return round(moment.timestamp() * 1000) if moment else None


def as_number(value: float | None) -> float | str:
    if value is None or math.isnan(value):
        return "NaN"
    return value if math.isfinite(value) else "Infinity" if value > 0 else "-Infinity"
