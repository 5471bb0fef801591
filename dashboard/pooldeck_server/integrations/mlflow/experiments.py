"""An experiment is a flow."""

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from pooldeck.protocol import limits
from pooldeck_server.core import locks
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import NotFound, Refused
from pooldeck_server.integrations.mlflow import filters
from pooldeck_server.integrations.mlflow.calls import ALREADY_EXISTS, Call, Json, as_ms, as_pairs, key_of, pair_of
from pooldeck_server.integrations.mlflow.models import Experiment
from pooldeck_server.integrations.trackers import describing, recording
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.team.secrets import selectors as secrets
from pooldeck_server.tracking.runs.models import Flow

DEFAULT_ID, DEFAULT_NAME = "0", "Default"
TAGS = 1000
_ATTRIBUTES = {name: name for name in ("name", "experiment_id", "creation_time", "last_update_time")}


def _flows(call: Call) -> QuerySet[Flow]:
    return call.project.flows.select_related("experiment")


def id_of(flow: Flow) -> str:
    return DEFAULT_ID if flow.name == DEFAULT_NAME else str(flow.pk)


def find(call: Call, key: str) -> Flow:
    """The default experiment always exists, but has a row only once it is written to."""
    if key == DEFAULT_ID:
        return _flows(call).filter(name=DEFAULT_NAME).first() or Flow(project=call.project, name=DEFAULT_NAME)
    number = int(key) if key.isascii() and key.isdecimal() and len(key) < 19 else 0
    return first_or_404(_flows(call).filter(pk=number), f"No Experiment with id={key[:80]} exists.")


def writable(call: Call, key: str) -> Flow:
    """Call this in a transaction."""
    if is_deleted(flow := find(call, key)):
        raise Refused(f"The experiment {key} must be in the 'active' state. Restore it first.")
    return recording.ensure_flow(call.caller, call.project, flow.name)


def is_deleted(flow: Flow) -> bool:
    return hasattr(flow, "experiment") and flow.experiment.is_deleted


def is_in_view(view_type: str, is_gone: bool) -> bool:
    return view_type == "ALL" or is_gone == (view_type == "DELETED_ONLY")


def _message(flow: Flow) -> Json:
    own = getattr(flow, "experiment", None)
    return {
        "experiment_id": id_of(flow),
        "name": flow.name,
        "artifact_location": f"mlflow-artifacts:/{id_of(flow)}",
        "lifecycle_stage": "deleted" if is_deleted(flow) else "active",
        "creation_time": as_ms(flow.created_at if flow.pk else flow.project.created_at),
        "last_update_time": as_ms(own.changed_at if own else flow.created_at if flow.pk else flow.project.created_at),
        "tags": as_pairs(own.tags if own else {}),
    }


def get(call: Call) -> Json:
    return {"experiment": _message(find(call, call.get("experiment_id", str)))}


def get_by_name(call: Call) -> Json:
    name = call.get("experiment_name", str)
    if flow := find(call, DEFAULT_ID) if name == DEFAULT_NAME else _flows(call).filter(name=name).first():
        return {"experiment": _message(flow)}
    raise NotFound(f"Could not find experiment with name {name[:80]!r}.")


def search(call: Call) -> Json:
    flows = [*_flows(call).exclude(name=DEFAULT_NAME).order_by("-pk"), find(call, DEFAULT_ID)]
    in_view = [_message(flow) for flow in flows if is_in_view(call.get("view_type", str, ""), is_deleted(flow))]
    found = filters.select(
        in_view, call.get("filter", str, ""), call.texts("order_by"), filters.of_messages(_ATTRIBUTES)
    )
    page, more = call.page(found)
    return {"experiments": page, **more}


def _hold_names(call: Call, new_name: str) -> None:
    call.caller.require_role(call.project, Role.MEMBER)
    locks.hold_named(f"experiments of project {call.project.pk}")
    if new_name == DEFAULT_NAME or _flows(call).filter(name=new_name).exists():
        raise Refused(f"Experiment {new_name[:80]!r} already exists.", ALREADY_EXISTS)


@transaction.atomic
def create(call: Call) -> Json:
    """`artifact_location` has no effect, since the files are the runs' own."""
    _hold_names(call, name := call.get("name", str))
    flow = recording.ensure_flow(call.caller, call.project, name)
    _change(call, flow, call.pairs("tags"))
    return {"experiment_id": id_of(flow)}


def _change(call: Call, flow: Flow, tags: dict[str, str], removed: str = "", **changes: bool) -> Json:
    own = Experiment.objects.select_for_update().get_or_create(flow=flow)[0]
    kept = {key: value for key, value in own.tags.items() if key != removed}
    if len(kept := kept | describing.masked(secrets.masker(call.project.pk), tags)) > TAGS:
        raise Refused(f"An experiment has up to {TAGS:,} tags.")
    Experiment.objects.filter(pk=own.pk).update(tags=kept, changed_at=timezone.now(), **changes)
    return {}


@transaction.atomic
def set_tag(call: Call) -> Json:
    return _change(call, writable(call, call.get("experiment_id", str)), dict([pair_of(call.given)]))


@transaction.atomic
def delete_tag(call: Call) -> Json:
    return _change(call, writable(call, call.get("experiment_id", str)), {}, key_of(call.given))


def _own_flow(call: Call) -> Flow:
    flow = find(call, call.get("experiment_id", str))
    has_others = flow.pk and flow.runs.exclude(owner=call.caller.user).exists()
    call.caller.require_role(call.project, Role.ADMIN if has_others else Role.MEMBER)
    if flow.name == DEFAULT_NAME:
        raise Refused("The default experiment cannot be renamed or deleted.")
    return flow


@transaction.atomic
def rename(call: Call) -> Json:
    flow, name = _own_flow(call), call.get("new_name", str)
    if not 0 < len(name) <= limits.TITLE_CHARS or not name.isprintable():
        raise Refused(f"Name it with 1 to {limits.TITLE_CHARS} characters on one line.")
    if name != flow.name:
        _hold_names(call, name)
        # Metaflow finds its data by the flow's name.
        if flow.runs.filter(kind="metaflow").exists():
            raise Refused("A Metaflow flow cannot be renamed.")
        Flow.objects.filter(pk=flow.pk).update(name=name)
    return _change(call, flow, {})


@transaction.atomic
def delete(call: Call) -> Json:
    """Hide it from MLflow's client, which can restore it. Its runs stay."""
    return _change(call, _own_flow(call), {}, is_deleted=True)


@transaction.atomic
def restore(call: Call) -> Json:
    return _change(call, _own_flow(call), {}, is_deleted=False)
