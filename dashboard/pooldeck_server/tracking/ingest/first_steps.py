"""Chooses the step at which a new attempt's automatic step counter starts."""

from django.db.models import Max, Q

from pooldeck.protocol import limits
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.series.models import Stream


def after(run_id: int, earlier: Q) -> int:
    """Return the step after the last one in the `earlier` streams or, if they have no metrics, after the last media."""
    found = Stream.objects.filter(earlier).aggregate(step=Max("next_step"))["step"]
    if found == 0:
        image = Run.objects.filter(pk=run_id, artifacts__kind="image").aggregate(step=Max("artifacts__step"))["step"]
        other = Run.objects.filter(pk=run_id).aggregate(step=Max("media_series__last_step"))["step"]
        last = max((step for step in (image, other) if step is not None), default=None)
        return 0 if last is None else min(max(0, last + 1), limits.INTEGER)
    return found or 0
