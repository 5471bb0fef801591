import json
import zlib
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction

from pooldeck.protocol.names import one_line
from pooldeck_server.core import live, locks
from pooldeck_server.core.database import batched, filter_in
from pooldeck_server.core.errors import Conflict, Forbidden, Refused
from pooldeck_server.team.accounts import tokens
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.tracking.reports import selectors
from pooldeck_server.tracking.reports.models import KeptFile, Link, Report
from pooldeck_server.tracking.storage import actions as storage
from pooldeck_server.tracking.storage.models import Blob

LINK_DAYS = 365
LINKS_PER_REPORT = 100


def _require_change(caller: Caller, report: Report) -> None:
    if not selectors.may_change(caller, report):
        raise Forbidden(f"Only its author or an admin of project {report.project.name} may change this report.")


def create(caller: Caller, project: Project, title: str, text: str = "") -> Report:
    caller.require_role(project, Role.MEMBER)
    return Report.objects.create(project=project, author=caller.user, title=one_line(title), text=text)


def save(caller: Caller, report: Report, snapshot: dict[str, Any], now: datetime) -> None:
    """Save a changed report. `snapshot` has what its panels show, if it is frozen."""
    _require_change(caller, report)
    packed = zlib.compress(json.dumps(snapshot).encode()) if report.frozen_at else b""
    fields = {"title": report.title, "text": report.text, "frozen_at": report.frozen_at, "snapshot": packed}
    with transaction.atomic():
        # The panels were gathered outside the transaction, since that may take seconds.
        if not Report.objects.filter(pk=report.pk, changed_at=report.changed_at).update(changed_at=now, **fields):
            raise Conflict("Someone changed the report just now. Try again.")
        _keep_files(report, set(_blobs_in(snapshot)), now)
        live.changed(live.RUNS)


def _blobs_in(data: Any) -> Iterator[int]:
    if isinstance(data, dict) and isinstance(data.get("file"), dict):
        yield data["file"]["blob"]
    for inner in data.values() if isinstance(data, dict) else data:
        if isinstance(inner, dict | list):
            yield from _blobs_in(inner)


def _keep_files(report: Report, blob_ids: set[int], now: datetime) -> None:
    former = set(report.kept_files.values_list("blob", flat=True))
    locks.hold(Blob, blob_ids)
    report.kept_files.all().delete()
    present = filter_in(Blob.objects.values_list("pk", flat=True), "pk", blob_ids)
    KeptFile.objects.bulk_create(KeptFile(report=report, blob_id=key) for key in present)
    for some in batched(list(former - blob_ids)):
        storage.discard_unused(Blob.objects.filter(pk__in=some), now)


@transaction.atomic
def delete(caller: Caller, report: Report, now: datetime) -> None:
    _require_change(caller, report)
    _keep_files(report, set(), now)
    report.delete()


def create_link(caller: Caller, report: Report, days: int, now: datetime) -> str:
    """Return the new link's token."""
    _require_change(caller, report)
    if not selectors.allows_links(report.project):
        raise Forbidden("An admin has turned off links for people without an account. Export the report instead.")
    if Link.objects.valid().filter(report=report).count() >= LINKS_PER_REPORT:
        raise Refused(f"A report has up to {LINKS_PER_REPORT} links. Revoke some.")
    token = tokens.new(tokens.Prefix.REPORT)
    Link.objects.create(
        report=report, creator=caller.user, expires_at=now + timedelta(days), **tokens.stored_form(token)
    )
    return token


def revoke_link(caller: Caller, report: Report, number: int, now: datetime) -> None:
    _require_change(caller, report)
    report.links.filter(pk=number, revoked_at=None).update(revoked_at=now)


def allow_links(caller: Caller, project: Project, is_allowed: bool) -> None:
    caller.require_role(project, Role.ADMIN)
    Project.objects.filter(pk=project.pk).update(allows_report_links=is_allowed)
