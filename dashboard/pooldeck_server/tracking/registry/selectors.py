from django.db.models import Q, QuerySet

from pooldeck.protocol import registry
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import Conflict, NotFound
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.registry.models import Entry, Use, Version
from pooldeck_server.tracking.runs.models import Run

_RERUNS_FOLLOWED = 20


def entries(caller: Caller) -> QuerySet[Entry]:
    shared = Entry.readers.through.objects.filter(caller.sees("project_id")).values("entry")
    # An empty filter stands for every project, but `|` would drop it.
    own = caller.sees("project_id")
    visible = Entry.objects.filter(own | Q(pk__in=shared)) if own else Entry.objects.all()
    return visible.select_related("project").order_by("-changed_at", "-pk")


def entry_named(caller: Caller, project: str, kind: str, name: str) -> Entry:
    missing = (
        f"Project {project[:80]} has no {registry.NOUNS[kind]} named {name[:80]!r} that you may read. "
        f"`pooldeck {kind}s list` lists them."
    )
    return first_or_404(
        entries(caller).filter(project__name=project.lower(), kind=kind, name=name), missing, "no_such_entry"
    )


def versions(caller: Caller) -> QuerySet[Version]:
    visible = Version.objects.filter(entry__in=entries(caller).order_by().values("pk"))
    return visible.select_related("entry__project", "creator").defer("manifest").order_by("-pk")


def version(caller: Caller, key: int) -> Version:
    return first_or_404(versions(caller).filter(pk=key), "There is no such version. It may have been deleted.")


def of_entry(entry: Entry) -> QuerySet[Version]:
    return entry.versions.select_related("creator").defer("manifest").prefetch_related("aliases").order_by("-number")


def version_in(entry: Entry, alias: str = "", number: int = 0) -> Version:
    chosen = Q(number=number) if not alias else Q() if alias.lower() == registry.LATEST else Q(aliases__name=alias)
    if found := of_entry(entry).filter(chosen).first():
        return found
    known = ", ".join([registry.LATEST, *entry.aliases.values_list("name", flat=True)[:10]])
    advice = f"Its aliases: {known}." if alias else f"Its last number is {entry.last_number}."
    raise NotFound(f"{entry.name} has no version {alias[:80] or number}. {advice}", "no_such_version")


def spelled(entry: Entry, reference: registry.Reference) -> str:
    which = f"@{reference.alias}" if reference.alias else f":{reference.number}"
    return f"{entry.kind} {entry.project.name}/{entry.name}{which}"


def resolve(entry: Entry, reference: registry.Reference, pinned_by: list[int]) -> Version:
    """Return the version that the first of these runs to use the reference got, or else the current one."""
    for run_id in pinned_by if reference.alias else ():
        uses = Use.objects.filter(Q(run=run_id) | Q(run__parent=run_id), reference=spelled(entry, reference))
        if use := uses.order_by("pk").first():
            if use.version is None:
                raise Conflict(
                    f"The version of {entry.name} that run {run_id} used has been deleted. Submit a new job."
                )
            return use.version
    return version_in(entry, reference.alias, reference.number)


def repeated_runs(run_id: int) -> list[int]:
    """Return the runs that this one repeats, the first of them first."""
    found = [run_id]
    while len(found) <= _RERUNS_FOLLOWED and (
        earlier := Run.objects.filter(pk=found[0]).values_list("rerun_of", flat=True).first()
    ):
        found.insert(0, earlier)
    return found[:-1]
