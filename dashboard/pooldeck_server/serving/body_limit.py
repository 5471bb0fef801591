"""Refuses large bodies at the door: Django spools all of a body to disk before any view or sign-in check."""

import json
import re
from typing import Any

from django.conf import settings

from pooldeck.protocol import limits
from pooldeck.protocol.units import format_bytes
from pooldeck_server.accounts.caller import Caller
from pooldeck_server.runs.identity import identify
from pooldeck_server.sockets.base import read

_CODE_UPLOAD = re.compile(r"/api/v1/projects/[^/]+/code/[^/]+/")


class BodyLimit:
    def __init__(self, application: Any) -> None:
        self._application = application

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = dict(scope["headers"])
        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        is_upload = scope["method"] == "PUT" and _CODE_UPLOAD.fullmatch(scope["path"])
        if is_upload and isinstance(await read(identify, headers.get(b"authorization", b"")), Caller):
            limit = limits.CODE_ARCHIVE_BYTES
        if b"transfer-encoding" in headers:
            await _refuse(send, 411, "length_required", "Send the request with a Content-Length.")
        elif int(headers.get(b"content-length", 0)) > limit:
            await _refuse(send, 413, "too_large", f"The request is larger than {format_bytes(limit)}. Send less.")
        else:
            await self._application(scope, receive, send)


async def _refuse(send: Any, status: int, code: str, detail: str) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps({"detail": detail, "code": code}).encode()})
