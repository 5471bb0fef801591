from typing import Any

from django import template

from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.team.accounts.selectors import projects
from pooldeck_server.tracking.reports import selectors

register = template.Library()
OFFERED_REPORTS = 50


@register.simple_tag(takes_context=True)
def report_choices(context: Any) -> dict[str, Any]:
    """Return the reports that the user may add a panel to, and the projects in which they may start one."""
    caller = caller_of(context["request"])
    own = [project for project in projects(caller) if caller.has_role(project.pk, Role.MEMBER)]
    return {
        "projects": own,
        "reports": selectors.reports(caller).filter(author=caller.user, project__in=own)[:OFFERED_REPORTS],
    }
