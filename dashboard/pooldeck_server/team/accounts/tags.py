import secrets
from typing import Any

from django import template
from django.utils.html import format_html
from django.utils.safestring import SafeString

from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.accounts.idempotency import KEY_FIELD
from pooldeck_server.team.accounts.models import Project
from pooldeck_server.team.accounts.selectors import projects

register = template.Library()


@register.simple_tag(takes_context=True)
def form_token(context: Any) -> SafeString:
    """Render the hidden fields that every POST form needs: the CSRF token and a random idempotency key."""
    key = format_html('<input type="hidden" name="{}" value="{}" data-keep>', KEY_FIELD, secrets.token_hex(16))
    return format_html('<input type="hidden" name="csrfmiddlewaretoken" value="{}">{}', context["csrf_token"], key)


@register.simple_tag(takes_context=True)
def project_to_name(context: Any) -> str:
    """Return one of the user's projects if their commands must name it, since they are not in the default one."""
    own = list(projects(caller_of(context["request"])).values_list("name", flat=True))
    return own[0] if own and Project.DEFAULT_NAME not in own else ""
