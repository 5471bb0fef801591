from django.db.models import QuerySet

from pooldeck_server.automation.schedules.models import Schedule, Tick
from pooldeck_server.core.database import first_or_404
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Role


def schedules(caller: Caller) -> QuerySet[Schedule]:
    return (
        Schedule.objects.filter(caller.sees("project_id"))
        .select_related("project", "owner", "entry")
        .order_by("name", "pk")
    )


def schedule(caller: Caller, number: int | str) -> Schedule:
    return first_or_404(schedules(caller).filter(pk=number), "There is no such schedule in your projects.")


def history(of_schedule: Schedule) -> QuerySet[Tick]:
    return of_schedule.ticks.select_related("run").defer("run__params", "run__notes").order_by("-pk")


def may_change(caller: Caller, of_schedule: Schedule) -> bool:
    least = Role.MEMBER if of_schedule.owner_id == caller.user.pk else Role.ADMIN
    return caller.task is None and caller.has_role(of_schedule.project_id, least)
