from itertools import accumulate

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from pooldeck_server.core.errors import NotFound
from pooldeck_server.core.pages.base import page_of
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.tracking.files import actions, previews, selectors
from pooldeck_server.tracking.runs.views import run_context

ENTRIES_PER_PAGE = 100


def _breadcrumbs(folder: str) -> list[tuple[str, str]]:
    names = folder.split("/") if folder else []
    return list(zip(names, accumulate(names, lambda above, name: f"{above}/{name}"), strict=True))


def file_list(request: HttpRequest, run: str) -> HttpResponse:
    context, folder = run_context(request, run), request.GET.get("folder", "").strip("/")[:1000]
    page = page_of(request, selectors.listing(context["run"], folder), ENTRIES_PER_PAGE)
    context["paths"] = selectors.paths_to_register(context["run"])
    return render(request, "tracking/files/files.html", context | {"page": page, "trail": _breadcrumbs(folder)})


def file_page(request: HttpRequest, run: str, artifact: int) -> HttpResponse:
    context, found = run_context(request, run), selectors.artifact(caller_of(request), artifact)
    if found.run_id != context["run"].pk:
        raise NotFound("That file belongs to another run.")
    context |= {"artifact": found, "preview": previews.of(found), "trail": _breadcrumbs(found.name.rpartition("/")[0])}
    return render(request, "tracking/files/file.html", context)


@require_POST
def delete_file(request: HttpRequest, artifact: int) -> HttpResponse:
    caller = caller_of(request)
    found = selectors.artifact(caller, artifact)
    actions.delete(caller, found)
    messages.success(request, f"Deleted {found.name}.")
    return redirect("run-files", found.run_id)
