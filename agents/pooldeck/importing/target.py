"""Sends an import's requests, and counts what came and what did not."""

import contextlib
import importlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pooldeck.client.api import Api, ApiError, Unreachable, retry_while_unreachable
from pooldeck.errors import PooldeckError

PATIENCE_SECONDS = 120
LISTED_PROBLEMS = 1000


@dataclass
class Target:
    # This is None in a dry run.
    api: Api | None
    project: str
    on_progress: Callable[["Target"], None]
    came: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)

    def count(self, what: str, count: int = 1) -> None:
        if count:
            self.came[what] += count
            self.on_progress(self)

    def lose(self, what: str, problem: str, count: int = 1) -> None:
        if count:
            self.left_out[what] += count
            self.problems += [problem][: LISTED_PROBLEMS - len(self.problems)]

    @contextlib.contextmanager
    def isolated(self, what: str, name: object) -> Iterator[None]:
        """Let a failure cost only this part, unless everything after it would fail too."""
        try:
            yield
        except Exception as error:
            # Another tracker's client raises errors of many kinds for a damaged store.
            if isinstance(error, Unreachable) or (isinstance(error, ApiError) and error.status == 401):
                raise
            self.lose(what, f"{name}: {str(error).strip().partition(chr(10))[0][:300] or type(error).__name__}")

    def call(self, request: Callable[[Api], Any]) -> Any:
        api = self.api
        return {} if api is None else retry_while_unreachable(lambda: request(api), None, PATIENCE_SECONDS)

    def send(self, method: str, path: str, content: dict[str, Any]) -> Any:
        return self.call(lambda api: api.request(method, path, json.dumps(content).encode(), json.loads))

    def put_file(self, path: str, source: Path) -> None:
        def upload(api: Api) -> None:
            with source.open("rb") as file:
                api.upload(path, file, size_bytes)

        size_bytes = source.stat().st_size
        self.call(upload)


def client_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise PooldeckError(
            f"Reading this needs {name}'s own client. Install it here: pip install 'pooldeck[{name}]'"
        ) from None


def files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
