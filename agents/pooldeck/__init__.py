"""Track experiments with `init`, `log` and `finish`; read them back with `Client`. See docs/guides/tracking.md."""

import importlib

__version__ = "0.2.0"
__all__ = ["Client", "PooldeckError", "Run", "finish", "init", "log"]
__all__ += ["Audio", "Histogram", "Html", "Image", "Table", "Text", "Video"]

# This is not imported from typing, which would take most of the time of `import pooldeck`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pooldeck.errors import PooldeckError
    from pooldeck.public import Client
    from pooldeck.sdk.media.kinds import Audio, Histogram, Html, Image, Table, Text, Video
    from pooldeck.sdk.run import Run
    from pooldeck.sdk.starting import finish, init, log

_HOMES = {"Client": "public", "PooldeckError": "errors", "Run": "sdk.run"}
_HOMES.update(dict.fromkeys(("finish", "init", "log"), "sdk.starting"))


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"pooldeck has no {name!r}. It has {', '.join(__all__)}.")
    globals()[name] = getattr(importlib.import_module(f"pooldeck.{_HOMES.get(name, 'sdk.media.kinds')}"), name)
    return globals()[name]


def __dir__() -> "list[str]":
    return [*__all__, "__version__"]
