from typing import Any

from django import template

from pooldeck_server.core import pinning
from pooldeck_server.core.pages.base import server_address
from pooldeck_server.fleet.pools.forms import DefaultPoolForm
from pooldeck_server.fleet.pools.selectors import default_pool_of
from pooldeck_server.fleet.pools.wheel import SDK_FILE_NAME
from pooldeck_server.team.accounts.models import Project

register = template.Library()


@register.simple_tag(takes_context=True)
def sdk_install_command(context: Any) -> str:
    address = f"{server_address(context['request'])}/api/v1/install/{SDK_FILE_NAME}"
    download = f'curl {pinning.curl_options()}-fOH "Authorization: Bearer $POOLDECK_TOKEN" {address}'
    return f"{download} && pip install {SDK_FILE_NAME}"


@register.inclusion_tag("fleet/pools/of_project.html", takes_context=True)
def pool_facts(context: Any, project: Project) -> dict[str, Any]:
    pool = default_pool_of(project)
    return context.flatten() | {"default_pool": pool, "pool_form": DefaultPoolForm(initial={"pool": pool})}
