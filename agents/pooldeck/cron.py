"""Reads cron expressions in a time zone. Changes of daylight time are treated as Debian's cron treats them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from pooldeck.errors import PooldeckError

_WORDS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


def times_after(expression: str, zone: str, moment: datetime) -> Iterator[datetime]:
    """Yield times in UTC. In the hour that a zone repeats, its own times would compare as equal."""
    local = CronSim(_WORDS.get(expression.strip().lower(), expression), moment.astimezone(ZoneInfo(zone)))
    return (time for time in (one.astimezone(UTC) for one in local) if time > moment)


def check(expression: str, zone: str) -> None:
    try:
        ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        raise PooldeckError(f"{zone[:80]!r} is no time zone. Write it as in Europe/Paris or UTC.") from None
    try:
        if len(expression.split()) not in (1, 5):
            raise CronSimError("Wrong number of fields")
        next(times_after(expression, zone, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        raise PooldeckError(
            f"{expression[:80]!r} is no cron expression that ever applies ({str(error).lower() or 'no such day'}). "
            "Give the minute, hour, day, month and weekday, as in '0 3 * * mon-fri', or @daily."
        ) from None
