"""Makes, resumes and changes runs for W&B's client."""

import json
import time
from functools import partial
from typing import Any

from django.utils import timezone

from pooldeck.protocol import limits
from pooldeck_server.core import live, locks, writer
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import Refused
from pooldeck_server.integrations.trackers import describing, endings, recording
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.trackers.requests import parse
from pooldeck_server.integrations.wandb import calls, reading, streaming
from pooldeck_server.integrations.wandb.calls import WANDB, Call, Json
from pooldeck_server.team.alerts import raising
from pooldeck_server.team.alerts.models import Alert, Kind
from pooldeck_server.tracking.runs import selectors
from pooldeck_server.tracking.runs.models import Run

KEY_CHARS = 128
DEFINED_AXES = 10
# These become tags, such as `group:ablation`.
_LABELS = {"groupName": "group", "jobType": "job_type"}


def upsert(call: Call) -> Json:
    """The client repeats this whenever something changes. It gives an `id` once it has had the first answer."""
    if reference := call.get("id", str, ""):
        visible = ClientRun.objects.filter(call.caller.sees("flow__project"), tracker=WANDB).select_related(
            "run__project"
        )
        number = int(reference) if reference.isascii() and reference.isdecimal() and len(reference) < 19 else 0
        found = first_or_404(visible.filter(pk=number), "W&B's client can change only the runs that it has made.")
    else:
        found = writer.run(partial(_find_or_begin, call), call.get("name", str))
    selectors.require_change(call.caller, found.run, "log to")
    client_run = recording.write(found, partial(_apply, call, not reference))
    flow = {"id": str(client_run.flow_id), "name": client_run.flow.name}
    flow["entity"] = dict.fromkeys(("id", "name"), client_run.flow.project.name)  # type: ignore[assignment]
    return {
        "upsertBucket": {
            "bucket": reading.messages([client_run.run_id], client_run)[0] | {"project": flow},
            "inserted": False,
        }
    }


def _find_or_begin(call: Call) -> ClientRun:
    key = call.get("name", str)
    if not 0 < len(key) <= KEY_CHARS or "/" in key:
        raise Refused(f"A run's id has 1 to {KEY_CHARS} characters, and no slash.")
    flow = recording.ensure_flow(call.caller, call.project, call.flow_name)
    locks.hold_named(f"wandb run {flow.pk} {key}")
    if found := calls.existing(call.project, flow.name, key):
        return found
    client_run = recording.begin(call.caller, WANDB, flow, key, recording.run_id_for(WANDB, flow, key), time.time())
    endings.note_heartbeat(client_run)
    client_run.save()
    return client_run


def _apply(call: Call, is_first: bool, client_run: ClientRun) -> ClientRun:
    state, masker = client_run.state, describing.masker_for(client_run)
    known_count = len(masker.values)
    if is_first and state.pop("is_resuming", False):
        streaming.resume(call.caller, client_run, time.time())
    config = parse(call.get("config", str, "") or "{}", dict, "config")
    values = {name: one["value"] if isinstance(one, dict) and "value" in one else one for name, one in config.items()}
    if axes := _axes(values.pop("_wandb", None)):
        state["axes"] = axes
    if left_out := describing.add_params(client_run.run_id, describing.masked(masker, values)):
        warning = f"{left_out:,} of the config's keys are left out: a run has up to {limits.PARAMS:,} values in 1 MB."
        Run.objects.filter(pk=client_run.run_id, warnings=[]).update(warnings=[warning])
    former = _tags(state)
    texts = {
        name: call.first(*names) or None
        for name, names in (("name", ("displayName", "display_name")), ("notes", ("notes",)))
    }
    texts |= {label: call.first(name)[: limits.TITLE_CHARS] or None for name, label in _LABELS.items()}
    texts |= {name: call.first(name)[:1000] or None for name in ("commit", "repo", "host", "program")}
    given = describing.masked(masker, {name: text for name, text in texts.items() if text})
    if call.given.get("tags") is not None:
        given["tags"] = [masker.text(str(tag))[: limits.TAG_CHARS] for tag in call.get("tags", list)[: limits.TAGS]]
    # What a user has changed on the page stays, unless the client changes it too.
    news = {name: value for name, value in given.items() if state.get(name) != value}
    state |= news
    tags = _tags(state)
    describing.annotate(call.caller, client_run.run, news.get("name"), news.get("notes"), tags - former, former - tags)
    if summary := call.get("summaryMetrics", str, ""):
        streaming.set_summary(client_run, masker, parse(summary, dict, "summaryMetrics"))
        streaming.store_summary(client_run)
    describing.remember_secrets(client_run, masker, known_count)
    client_run.save(update_fields=["state", "heard_at"])
    live.changed(live.run_topic(client_run.run.uuid), live.RUNS)
    return client_run


def _tags(state: Json) -> set[str]:
    return {*state.get("tags", ()), *(f"{label}:{state[label]}" for label in _LABELS.values() if label in state)}


def _axes(internal: Any) -> list[str]:
    """Return the step metrics of `define_metric`. In a definition, "1" is its name and "5" its step metric."""
    defined = internal.get("m") if isinstance(internal, dict) else None
    metrics = [one if isinstance(one, dict) else {} for one in defined] if isinstance(defined, list) else []
    places = (one.get("5") for one in metrics)
    names = (metrics[at - 1].get("1") for at in places if type(at) is int and 0 < at <= len(metrics))
    fitting = (
        name.replace("\\.", ".")
        for name in names
        if isinstance(name, str) and 0 < len(name) <= limits.METRIC_NAME_CHARS
    )
    return list(dict.fromkeys(fitting))[:DEFINED_AXES]


def resume_status(call: Call) -> Json:
    flow = {"id": call.flow_name, "name": call.flow_name, "entity": dict.fromkeys(("id", "name"), call.project.name)}
    if (found := calls.existing(call.project, call.flow_name, call.get("name", str))) is None:
        return {"model": flow | {"bucket": None}}
    selectors.require_change(call.caller, found.run, "resume")

    def note(client_run: ClientRun) -> ClientRun:
        client_run.state["is_resuming"] = True
        client_run.save(update_fields=["state"])
        return client_run

    client_run = recording.write(found, note)
    state, bucket = client_run.state, reading.messages([client_run.run_id], client_run)[0]
    counts = {f"{name}LineCount": state.get("counts", {}).get(name, 0) for name in ("history", "events", "log")}
    tail = json.dumps([json.dumps(state["tail"])] if "tail" in state else [])
    # A masked value must not come back as the script's setting.
    bucket["config"] = reading.config_of(Run.objects.get(pk=client_run.run_id), without_masked=True)
    # Without `wandbConfig`, the client would take the run for one that never started.
    return {
        "model": flow
        | {"bucket": bucket | counts | {"historyTail": tail, "eventsTail": "[]", "wandbConfig": '{"t":1}'}}
    }


def stop_status(call: Call) -> Json:
    return {"project": {"run": {"stopped": streaming.is_cancelled(call.client_run("runId"))}}}


def alert(call: Call) -> Json:
    client_run, now = call.client_run("runName"), timezone.now()
    selectors.require_change(call.caller, run := client_run.run, "send alerts of")
    masker = describing.masker_for(client_run)
    title, text = (
        " ".join(masker.text(call.get("title", str)).split())[:200],
        masker.text(call.get("text", str, ""))[:4096],
    )
    new = Alert(kind=Kind.SCRIPT_ALERT, title=f"Run {run.pk}: {title}", text=text, path=f"/runs/{run.pk}/", at=now)
    # Alerts with one title count once within the time that the script has asked for.
    occasion = int(now.timestamp() // max(60, call.get("waitDuration", int, 0) / 1000))
    writer.run(partial(raising.about_own_work, new, run.project_id, run.owner_id, (title, occasion)), run.pk)
    return {"notifyScriptableRunAlert": {"success": True}}
