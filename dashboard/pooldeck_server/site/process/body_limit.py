"""Refuses oversized requests early, because Django spools a whole body to disk before any view or sign-in check."""

import json
import re
import shutil
from typing import Any

from django.conf import settings

from pooldeck.protocol import engines, environments, limits, uploads
from pooldeck.protocol.units import format_bytes
from pooldeck_server.core.errors import Forbidden, Refused
from pooldeck_server.core.sockets.base import read
from pooldeck_server.integrations.trackers import requests as tracker_requests
from pooldeck_server.integrations.wandb import signed_urls
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.team.accounts.selectors import project_named
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.identity import identify
from pooldeck_server.tracking.runs.task_tokens import EngineJob
from pooldeck_server.tracking.storage.stores import StoreFailed

_LOCKS = "/api/v1/locks/"
_CODE_UPLOAD = re.compile(r"/api/v1/projects/[^/]+/code/[^/]+/")
_BATCH_UPLOAD = re.compile(r"/api/v1/attempts/[^/]+/batches/")
_FILE_UPLOAD = re.compile(r"/api/v1/runs/([^/]+)/artifacts/")
_PART_UPLOAD = re.compile(r"/api/v1/uploads/[^/]+/parts/[^/]+/")
_DATASTORE_UPLOAD = re.compile(r"/metaflow/([^/]+)/files/.+")
_MLFLOW_UPLOAD = re.compile(r"/mlflow/([^/]+)/api/2.0/mlflow-artifacts/artifacts/.+", re.DOTALL)
_WANDB_UPLOAD = re.compile(r"/wandb/-/uploads/([^/]+)")
_TRACKERS = ("/wandb/", "/mlflow/")


def _tracker_limit(path: str, authorization: bytes, size_bytes: int) -> int:
    if signed := _WANDB_UPLOAD.fullmatch(path):
        signed_urls.read(signed_urls.UPLOAD, signed[1])
        return _limit_if_room(limits.FILE_BYTES, size_bytes)
    if (caller := tracker_requests.caller_with(authorization.decode("latin-1"))) is None:
        raise Forbidden("An upload needs a user's or a task's token. Make a new one in the dashboard.")
    if upload := _MLFLOW_UPLOAD.fullmatch(path):
        caller.require_role(project_named(caller, upload[1]), Role.MEMBER)
        return _limit_if_room(limits.FILE_BYTES, size_bytes)
    return tracker_requests.BODY_BYTES


def _upload_limit(path: str, authorization: bytes, size_bytes: int) -> int:
    """Return the body limit for an upload. Raise Refused if the sender may not upload, which is the clearer error."""
    file_upload, datastore_upload = _FILE_UPLOAD.fullmatch(path), _DATASTORE_UPLOAD.fullmatch(path)
    if path == f"/api/v1/{engines.ROUTE}" and isinstance(identify(authorization), EngineJob):
        return 2 * limits.BATCH_BYTES
    if path == _LOCKS and isinstance(identify(authorization), Caller):
        return environments.LOCK_BYTES
    is_part = _PART_UPLOAD.fullmatch(path)
    if not (
        file_upload or datastore_upload or is_part or _CODE_UPLOAD.fullmatch(path) or _BATCH_UPLOAD.fullmatch(path)
    ):
        return settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    if not isinstance(caller := identify(authorization), Caller):
        raise Forbidden("An upload needs a user's or a task's token. Make a new one in the dashboard.")
    if is_part:
        return _limit_if_room(uploads.part_bytes_for(limits.FILE_BYTES), size_bytes)
    if datastore_upload:
        caller.require_role(project_named(caller, datastore_upload[1]), Role.MEMBER)
    elif file_upload:
        runs.require_change(caller, runs.bare_run(caller, file_upload[1]), "add files to")
    else:
        # An oversized batch must be able to arrive, so that it gets a final rejection instead of endless retries.
        return limits.CODE_ARCHIVE_BYTES if _CODE_UPLOAD.fullmatch(path) else 2 * limits.BATCH_BYTES
    return _limit_if_room(limits.FILE_BYTES, size_bytes)


def _limit_if_room(limit: int, size_bytes: int) -> int:
    needed_bytes = size_bytes * (1 if settings.STORAGE else 2)
    if size_bytes <= limit and needed_bytes > shutil.disk_usage(settings.STATE_DIR).free:
        raise StoreFailed(f"The server's disk has no room for {format_bytes(size_bytes)} more. Tell an admin.")
    return limit


class BodyLimit:
    def __init__(self, application: Any) -> None:
        self._application = application

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = dict(scope["headers"])
        size_bytes, limit = int(headers.get(b"content-length", 0)), settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        is_trackers = scope["path"].startswith(_TRACKERS)
        if size_bytes > limit and (is_trackers or scope["method"] == ("POST" if scope["path"] == _LOCKS else "PUT")):
            try:
                limit = await read(
                    _tracker_limit if is_trackers else _upload_limit,
                    scope["path"],
                    headers.get(b"authorization", b""),
                    size_bytes,
                )
            except Refused as refusal:
                await _refuse(send, refusal.status, refusal.code, str(refusal))
                return
        if b"transfer-encoding" in headers and is_trackers and await _is_empty(receive):
            await self._application(scope, _after_empty_body(receive), send)
        elif b"transfer-encoding" in headers:
            await _refuse(send, 411, "length_required", "Send the request with a Content-Length.")
        elif size_bytes > limit:
            await _refuse(send, 413, "too_large", f"The request is larger than {format_bytes(limit)}. Send less.")
        else:
            await self._application(scope, receive, send)


async def _is_empty(receive: Any) -> bool:
    """Other trackers' clients send an empty file in chunks, without a length."""
    while not (message := await receive()).get("body"):
        if not message.get("more_body"):
            return message["type"] == "http.request"
    return False


def _after_empty_body(receive: Any) -> Any:
    unread = [{"type": "http.request", "body": b""}]

    async def replay() -> Any:
        return unread.pop() if unread else await receive()

    return replay


async def _refuse(send: Any, status: int, code: str, detail: str) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps({"detail": detail, "code": code}).encode()})
