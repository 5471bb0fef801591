"""What the settings say is too old. A run with the tag `keep` is spared."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet

from pooldeck_server.artifacts import actions as artifacts
from pooldeck_server.runs.models import FINAL_STATES, Run
from pooldeck_server.storage import actions as storage
from pooldeck_server.storage.models import Blob
from pooldeck_server.upkeep import deletion

KEEP_TAG = "keep"


def apply(now: datetime) -> None:
    if settings.KEEP_RUNS_DAYS:
        deletion.delete(list(_older_than(settings.KEEP_RUNS_DAYS, now).values_list("pk", flat=True)), now)
    if settings.KEEP_ARTIFACTS_DAYS:
        for run in _older_than(settings.KEEP_ARTIFACTS_DAYS, now).filter(artifact_count__gt=0).only("uuid"):
            with transaction.atomic():
                artifacts.remove(run, run.artifacts.all(), now)
                Run.objects.filter(pk=run.pk).update(artifacts_expired_at=now)
    lapsed = Blob.objects.filter(kept_until__lte=now)
    if lapsed.exists():
        with transaction.atomic():
            storage.discard_unused(lapsed, now)
            lapsed.update(kept_until=None)


def _older_than(days: float, now: datetime) -> QuerySet[Run]:
    """A run that was delivered late has its full time from then."""
    cutoff = now - timedelta(days=days)
    old = Run.objects.filter(state__in=FINAL_STATES, ended_at__lt=cutoff)
    return old.exclude(tags__name__iexact=KEEP_TAG).exclude(attempts__last_seen_at__gte=cutoff)
