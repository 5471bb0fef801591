"""Gives the files in a report their addresses. Each address opens one file of one report, and no other."""

import base64
import contextlib

from django.core import signing

from pooldeck.protocol import limits
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import NotFound
from pooldeck_server.tracking.media.selectors import File
from pooldeck_server.tracking.reports.models import Report
from pooldeck_server.tracking.storage.models import Blob
from pooldeck_server.tracking.storage.selectors import open_content

EXPORTED_BYTES = 100 * limits.MIB


def _signer(report: Report) -> signing.Signer:
    # A file that an edit has taken out of the report must no longer open.
    return signing.Signer(salt=f"pooldeck.report.{report.pk}.{report.changed_at.timestamp()}")


class Signed:
    def __init__(self, report: Report, base: str) -> None:
        self._signer, self._base = _signer(report), base

    def url_of(self, file: File) -> str:
        return f"{self._base}?file={self._signer.sign_object([file['sha256'], file['type']])}"


def blob_and_type(report: Report, signed: str) -> tuple[Blob, str]:
    missing = "The report has no such file. Reload it."
    try:
        sha256, media_type = _signer(report).unsign_object(signed)
    except signing.BadSignature:
        raise NotFound(missing) from None
    return first_or_404(Blob.objects.filter(project=report.project_id, sha256=sha256), missing), media_type


class Embedded:
    def __init__(self, report: Report) -> None:
        self._blobs, self._room_bytes = Blob.objects.filter(project=report.project_id), EXPORTED_BYTES

    def url_of(self, file: File) -> str:
        blob = self._blobs.filter(sha256=file["sha256"], size_bytes__lte=self._room_bytes).first()
        if blob is None:
            return ""
        self._room_bytes -= blob.size_bytes
        with contextlib.closing(open_content(blob)) as content:
            charset = ";charset=utf-8" * file["type"].startswith("text/")
            return f"data:{file['type']}{charset};base64,{base64.b64encode(content.read()).decode()}"
