from functools import partial
from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone

from pooldeck.protocol.entries import DEFAULT_IDLE_SECONDS
from pooldeck.protocol.limits import GPUS_PER_NODE
from pooldeck_server.compute.entry import notebooks, selectors, stacks
from pooldeck_server.core.errors import Conflict
from pooldeck_server.core.pages.base import page_of, post_data, run_form_action, server_origin
from pooldeck_server.fleet.environments import selectors as environments
from pooldeck_server.fleet.pools.selectors import pool_named
from pooldeck_server.team.accounts.caller import Caller, caller_of
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.team.accounts.selectors import projects
from pooldeck_server.tracking.runs.selectors import bare_run
from pooldeck_server.tracking.runs.views import run_context

OFFERED_LOCKS = 50


class NotebookForm(forms.Form):
    gpus = forms.IntegerField(label="GPUs", min_value=0, max_value=GPUS_PER_NODE)
    project = forms.ChoiceField(initial=Project.DEFAULT_NAME)
    lock = forms.TypedChoiceField(
        label="Environment",
        coerce=int,
        required=False,
        empty_value=None,
        help_text="JupyterLab is added if it is missing.",
    )
    idle_minutes = forms.IntegerField(
        label="Stop when idle for, in minutes", initial=DEFAULT_IDLE_SECONDS // 60, min_value=1, max_value=7 * 24 * 60
    )

    def __init__(self, caller: Caller, data: Any, gpus: int) -> None:
        super().__init__(data, initial={"gpus": gpus})
        own = [project for project in projects(caller) if caller.has_role(project.pk, Role.MEMBER)]
        newest: dict[int, tuple[int, str]] = {}
        for lock in environments.locks(caller).filter(environment__project__in=own)[:OFFERED_LOCKS]:
            newest.setdefault(
                lock.environment_id, (lock.pk, f"{lock.environment.name} ({lock.environment.project.name})")
            )
        self.fields["project"].choices = [(one.name, one.name) for one in own]  # type: ignore[attr-defined]
        self.fields["lock"].choices = [("", "The node's Python"), *newest.values()]  # type: ignore[attr-defined]


def new_notebook(request: HttpRequest, pool: str) -> HttpResponse:
    caller, found = caller_of(request), pool_named(pool)
    form = NotebookForm(caller, post_data(request), int(any(shape.gpus for shape in found.shapes.all())))
    submit = partial(notebooks.submit, caller, pool=found.name)
    if run := run_form_action(form, lambda idle_minutes, **job: submit(idle_seconds=60 * idle_minutes, **job)):
        return redirect("run", run.pk)
    return render(
        request, "core/form_page.html", {"title": f"A notebook on {found.name}", "form": form, "action": "Start"}
    )


def open_notebook(request: HttpRequest, run: str) -> HttpResponse:
    caller = caller_of(request)
    found = bare_run(caller, run)
    if not (url := notebooks.access(caller, found, server_origin(request)).url):
        raise Conflict(f"This server has no domain for notebooks. Run `pooldeck notebook {found.pk}` to open it.")
    return redirect(url)


def stack_page(request: HttpRequest, run: str) -> HttpResponse:
    caller, context = caller_of(request), run_context(request, run)
    found = context["run"]
    if request.method == "POST":
        return redirect("run-stacks", found.pk, stacks.take(caller, found, timezone.now()).pk)
    return _render_stacks(request, context, selectors.dumps_of(caller, found).first())


def dump_page(request: HttpRequest, run: str, dump: int) -> HttpResponse:
    context = run_context(request, run)
    return _render_stacks(request, context, selectors.dump(caller_of(request), context["run"], dump))


def _render_stacks(request: HttpRequest, context: dict[str, Any], dump: Any) -> HttpResponse:
    context |= {"dump": dump, "dumps": page_of(request, selectors.dumps_of(caller_of(request), context["run"]), 10)}
    context |= {"analysis": stacks.analysis_of(dump) if dump and dump.is_complete else None}
    return render(request, "compute/entry/stacks.html", context)
