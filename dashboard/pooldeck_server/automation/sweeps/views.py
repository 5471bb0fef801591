import math
from typing import Any

from django.db.models import Case, F, When
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from pooldeck_server.automation.sweeps import actions, selectors, serializers, studies
from pooldeck_server.automation.sweeps.models import Sweep, Trial
from pooldeck_server.core.pages.base import page_of, read_query
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.tracking.files.selectors import paths_to_register
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.search import drawing

SHOWN_PARAMETERS = 8
# The parallel coordinates have this many of the best trials, and as many of the latest.
DRAWN_TRIALS = 150


def sweep_list(request: HttpRequest) -> HttpResponse:
    page = page_of(request, selectors.sweeps(caller_of(request)), 25)
    rows = [(sweep, studies.ranked(sweep).first()) for sweep in page]
    return render(request, "automation/sweeps/list.html", {"page": page, "rows": rows})


def sweep_context(request: HttpRequest, run: Run) -> dict[str, Any]:
    sweep = Sweep.objects.get(pk=run.pk)
    config, progress = sweep.config, selectors.progress(sweep)
    varied = [one.name for one in config.parameters if len(one.values) != 1]
    names = sorted(varied, key=lambda name: -sweep.importances.get(name, 0))[:SHOWN_PARAMETERS]
    group = Case(When(ended_at=None, then=0), When(outcome=Trial.Outcome.COMPLETED, then=1), default=2)
    ordered = sweep.trials.order_by(group, (F("value") * config.sign).asc(nulls_last=True), "number")
    page, best = page_of(request, ordered.defer("drawn", "pruner_notes"), 25), progress["best"]
    states = dict(Run.objects.filter(pk__in=[one.run_id for one in page]).values_list("pk", "state"))
    best_run = best and Run.objects.filter(pk=best.run_id or 0).first()
    unit, (hours, values) = "GPU-hours" if sweep.job["gpus"] else "hours of trials", selectors.best_so_far(sweep)
    weights = [{"label": name, "index": 0, "value": share} for name, share in sweep.importances.items()]
    return progress | {
        "sweep": sweep,
        "unit": unit,
        "ended_count": sweep.trial_count - progress["trials"]["waiting"] - progress["trials"]["running"],
        "names": names,
        "page": page,
        "rows": [
            (one, one.outcome or states.get(one.run_id or 0), [one.params[name] for name in names]) for one in page
        ],
        "best_run": best_run,
        "best_version": best_run and best_run.versions.filter(entry__kind="model").select_related("entry").last(),
        "paths": best_run and paths_to_register(best_run),
        "staircase": values
        and drawing.lines([drawing.Line(config.metric, hours, values)], "Best so far", unit, has_legend=False),
        "importances": weights and drawing.bars(weights[:12], "Importance of each parameter"),
        "parallel": _parallel(sweep, names),
    }


def _parallel(sweep: Sweep, names: list[str]) -> str:
    valued = (
        sweep.trials.filter(value__isnull=False, run__isnull=False)
        .exclude(outcome="")
        .only("run", "params", "value", "outcome", "sweep")
    )
    best = valued.order_by(F("value") * sweep.config.sign)[:DRAWN_TRIALS]
    trials = sorted(
        {*best, *valued.order_by("-number")[:DRAWN_TRIALS]}, key=lambda one: -sweep.config.sign * (one.value or 0)
    )
    rows = [
        {
            "id": trial.run_id,
            "label": f"#{trial.run_id} {trial.outcome}",
            "values": [*(trial.params[name] for name in names), trial.value],
            "index": 0,
            "colour": "#4c6ef5" if place >= len(trials) - math.ceil(len(trials) / 10) else "#8a93a377",
        }
        for place, trial in enumerate(trials)
    ]
    return drawing.parallel([*names, sweep.config.metric], rows, "Parallel coordinates") if rows else ""


@require_POST
def change(request: HttpRequest, run: str) -> HttpResponse:
    caller, now = caller_of(request), timezone.now()
    sweep = selectors.sweep(caller, run)
    if "pause" in request.POST:
        actions.pause(caller, sweep, now)
    elif "resume" in request.POST:
        actions.resume(caller, sweep, now)
    else:
        typed = {name: value for name, value in request.POST.items() if value}
        actions.extend(caller, sweep, now, **read_query(request, serializers.Extension, typed))
    return redirect("run", sweep.pk)
