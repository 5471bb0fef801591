from typing import Any

from django import template

from pooldeck.protocol import units
from pooldeck.protocol.masking import MASK, Masker
from pooldeck.protocol.secret_names import is_secret_variable
from pooldeck_server.team.secrets import selectors as secrets
from pooldeck_server.tracking.runs.models import WAITING_STATES, Job, Provenance, Run, State

register = template.Library()


@register.inclusion_tag("tracking/runs/sources.html", takes_context=True)
def source_files(context: template.RequestContext, provenance: Provenance) -> dict[str, Any]:
    """Render the list of source files, and the content of the one that the URL selects."""
    files = list(provenance.sources.all())
    chosen = next((one for one in files if one.path == context.request.GET.get("file")), files[0] if files else None)
    content = chosen.text.text if chosen and chosen.text else ""
    return {"files": files, "chosen": chosen, "content": content, "start": provenance.pk}


@register.filter
def typed_command(run: Run) -> str:
    """Return the command as the user typed it. An experiment's command is a single line for bash."""
    return run.command[-1] if run.kind == Run.Kind.EXPERIMENT else units.format_command(run.command)


@register.filter
def variable_lines(job: Job) -> list[str]:
    masker = Masker(secrets.values(job.run.project_id).values())
    shown = {name: MASK if is_secret_variable(name, value) else value for name, value in job.variables.items()}
    return [f"{name}={masker.text(value)}" for name, value in shown.items()]


@register.filter
def outline(run: Run) -> str:
    """Summarize a run's command, or else its parameters, in one short line."""
    return (typed_command(run) or ", ".join(f"{name}={value}" for name, value in run.params.items()))[:200]


CLOSING_DETAIL = "It counts as cancelled from now on. If it is heard from again, it is told to stop."


@register.filter
def cancel_dialog(run: Run) -> dict[str, str]:
    if run.state == State.LOST:
        return {"question": f"Close the lost run #{run.pk}?", "detail": CLOSING_DETAIL, "verb": "Close run"}
    if run.kind == Run.Kind.METAFLOW:
        detail = "Its flow is interrupted, as by Ctrl-C, and its steps get SIGTERM."
    elif run.kind == Run.Kind.SCRIPT:
        detail = "Its script is interrupted, as by Ctrl-C."
    elif run.kind == Run.Kind.SWEEP:
        detail = "It starts no more trials, and cancels those that wait or run."
    elif run.state in WAITING_STATES:
        detail = "It leaves the queue."
    else:
        detail = "Its tasks get SIGTERM and the pool's grace period; then all their processes are ended."
    return {"question": f"Cancel run #{run.pk}?", "detail": detail, "verb": "Cancel run"}
