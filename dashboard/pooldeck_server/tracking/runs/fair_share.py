"""Moves a user's waiting jobs back in a pool's queue, by that user's share of the pool's recent GPU time."""

from collections import defaultdict
from datetime import datetime, timedelta

from django.db.models import Sum

from pooldeck_server.tracking.runs.models import Attempt, Usage

# A user who had all of the recent time is moved back by this much. So no job can be overtaken for longer.
MAX_DELAY = timedelta(hours=24)
HALF_LIFE_DAYS, WINDOW_DAYS = 3, 14


def delays(pool_id: int, now: datetime) -> dict[int, float]:
    """Return the seconds by which each user's jobs count as submitted later."""
    used: dict[int, float] = defaultdict(float)
    recent = Usage.objects.filter(pool=pool_id, day__gt=now.date() - timedelta(days=WINDOW_DAYS))
    for owner, day, seconds in recent.values_list("owner", "day").annotate(Sum("gpu_seconds")):
        used[owner] += seconds * 0.5 ** (max(0, (now.date() - day).days) / HALF_LIFE_DAYS)
    # The ledger counts an attempt only once it has ended.
    running = Attempt.objects.filter(ended_at=None, task__job__pool=pool_id, gpu_count__gt=0).order_by()
    for owner, gpus, started_at in running.values_list("run__owner", "gpu_count", "started_at"):
        used[owner] += gpus * max(0.0, (now - (started_at or now)).total_seconds())
    total = sum(used.values())
    return {owner: round(MAX_DELAY.total_seconds() * seconds / total) for owner, seconds in used.items() if seconds}
