from typing import NamedTuple

from django.db.models import Count, Exists, Max, OuterRef, Q, QuerySet

from pooldeck.protocol.environments import Package
from pooldeck_server.core.errors import or_not_found
from pooldeck_server.fleet.environments.models import Build, Environment, Lock
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project


class Change(NamedTuple):
    name: str
    before: Package | None
    after: Package | None


def environments(caller: Caller) -> QuerySet[Environment]:
    visible = Environment.objects.filter(caller.sees("project_id")).select_related("project")
    used = Lock.objects.filter(
        Q(runs__isnull=False) | Q(jobs__isnull=False) | Q(versions__isnull=False) | Q(schedules__isnull=False),
        environment=OuterRef("pk"),
    )
    visible = visible.annotate(is_used=Exists(used))
    return visible.annotate(lock_count=Count("locks"), locked_at=Max("locks__locked_at")).order_by("-locked_at", "-pk")


def environment(caller: Caller, number: int | str) -> Environment:
    return or_not_found(environments(caller).filter(pk=number).first(), f"Your projects have no environment {number}.")


def locks(caller: Caller) -> QuerySet[Lock]:
    visible = Lock.objects.filter(caller.sees("environment__project_id"))
    return visible.select_related("environment__project", "made_by").order_by("-locked_at", "-pk")


def lock(caller: Caller, number: int | str, project: Project | None = None) -> Lock:
    among = locks(caller).filter(**({"environment__project": project} if project else {}))
    reference, where = str(number), f"project {project.name}" if project else "your projects"
    is_id = reference.isascii() and reference.isdecimal() and len(reference) < 18
    found = among.filter(pk=number).first() if is_id else None
    return or_not_found(found, f"There is no lock {reference[:40]} in {where}. Make one with `pooldeck env lock`.")


def builds(caller: Caller) -> QuerySet[Build]:
    visible = Build.objects.filter(caller.sees("project_id"))
    return visible.select_related("node__pool", "lock__environment").order_by("-pk")


def failed_build(lock: Lock, pool_id: int) -> Build | None:
    """Return the pool's latest finished build of this lock if that build failed."""
    ended = lock.builds.filter(node__pool=pool_id, state__in=[Build.State.COMPLETED, Build.State.FAILED])
    latest = ended.select_related("node").defer("log").order_by("ended_at", "pk").last()
    return latest if latest and latest.state == Build.State.FAILED else None


def changes(before: Lock, after: Lock) -> list[Change]:
    """List the packages that differ. One that moved from conda to PyPI appears as removed and as added."""
    old, new = ({(one.name, one.kind): one for one in side.content.locked.packages} for side in (before, after))

    def identity(package: Package | None) -> object:
        return package and (package.version, package.build, package.sha256, package.commit, package.source)

    pairs = ((key[0], old.get(key), new.get(key)) for key in sorted(old.keys() | new.keys()))
    return [Change(*pair) for pair in pairs if identity(pair[1]) != identity(pair[2])]
