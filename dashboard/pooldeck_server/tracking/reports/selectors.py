from django.conf import settings
from django.db.models import QuerySet

from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import NotFound
from pooldeck_server.team.accounts import tokens
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.tracking.reports.models import Link, Report


def reports(caller: Caller) -> QuerySet[Report]:
    visible = Report.objects.filter(caller.sees("project_id")).select_related("project", "author")
    return visible.defer("snapshot", "text").order_by("-changed_at")


def report(caller: Caller, number: int) -> Report:
    return first_or_404(reports(caller).filter(pk=number), "There is no such report in your projects.")


def may_change(caller: Caller, of_report: Report) -> bool:
    return caller.has_role(of_report.project_id, Role.MEMBER if of_report.author_id == caller.user.pk else Role.ADMIN)


def allows_links(project: Project) -> bool:
    return settings.REPORT_LINKS and project.allows_report_links


def link(token: str) -> Link:
    valid = Link.objects.valid().filter(digest=tokens.digest(token), creator__is_active=True)
    found = valid.select_related("report__project", "creator").defer("report__snapshot").first()
    if not (found and allows_links(found.report.project) and may_change(Caller(found.creator), found.report)):
        raise NotFound("This link has expired or been revoked. Ask the report's author for a new one.")
    return found
