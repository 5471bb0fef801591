from typing import Any

import orjson
from rest_framework.renderers import JSONRenderer


class QuickJSONRenderer(JSONRenderer):
    """Series and summaries are mostly floats, which the standard library writes twenty times more slowly."""

    def render(self, data: Any, *arguments: Any, **options: Any) -> bytes:
        try:
            return b"" if data is None else orjson.dumps(data, option=orjson.OPT_UTC_Z)
        except TypeError:
            # Such as a parameter beyond 64 bits.
            return super().render(data, *arguments, **options)
