import io
from typing import IO

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest


def spooled_body(request: HttpRequest) -> IO[bytes]:
    """Under ASGI, the file into which Django has spooled it, which saves a copy of a large upload."""
    return request._stream if isinstance(request, ASGIRequest) else io.BytesIO(request._stream.read())
