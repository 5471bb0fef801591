from typing import Any, cast

from django import forms
from django.conf import settings
from django.db.models import Q, QuerySet

from pooldeck.protocol import limits
from pooldeck.protocol.jobs import MAX_NODES
from pooldeck.protocol.names import NAME_CHARS
from pooldeck_server.core.pages.editing import EditForm
from pooldeck_server.fleet.pools import backends
from pooldeck_server.fleet.pools.models import Node, NodeShape, Pool, Price
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import User
from pooldeck_server.team.accounts.selectors import projects

# These settings apply only to pools of agents.
_TURNS = ["period_seconds", "cycle_seconds", "cycle_share_percent"]
_HEALTH = ["check_hours", "check_seconds", "cordons_slow_gpus"]
_IMAGES = ["registry", "base_image", "runs_images_on_host"]


class ShapeForm(forms.Form):
    gpus = forms.IntegerField(label="GPUs", initial=0, min_value=0, max_value=limits.GPUS_PER_NODE)
    gpu_model = forms.CharField(
        label="GPU model", max_length=100, required=False, help_text="On an engine, as in the node's label."
    )
    cpus = forms.IntegerField(label="CPUs", min_value=1, max_value=NodeShape.MAX_CPUS)
    memory_gb = forms.IntegerField(
        label="Memory, in GB", min_value=1, max_value=NodeShape.MAX_MEMORY_BYTES // limits.GIB
    )
    most_nodes = forms.IntegerField(label="Most nodes", initial=1, min_value=1, max_value=MAX_NODES)

    def clean(self) -> dict[str, Any]:
        values = self.cleaned_data
        values["memory_bytes"] = values.pop("memory_gb", 0) * limits.GIB
        return values


class _WithBackend(forms.Form):
    """A form with a back end's fields, which `cleaned_data` collects in one dict under "settings"."""

    def add_backend(self, backend: str) -> None:
        self._settings_form = backends.by_name()[backend].settings_form
        self.fields |= self._settings_form().fields

    def grouped(self, names: dict[str, Any]) -> dict[str, list[forms.BoundField]]:
        found = {title: [self[name] for name in group if name in self.fields] for title, group in names.items()}
        return {title: fields for title, fields in found.items() if fields}

    def clean(self) -> dict[str, Any]:
        if not self.errors:
            own = self._settings_form({name: self.cleaned_data.pop(name) for name in self._settings_form.base_fields})
            for name, errors in own.errors.items():
                self.add_error(name, errors)
            self.cleaned_data["settings"] = own.cleaned_data
        return self.cleaned_data


class NewPoolForm(_WithBackend):
    name = forms.CharField(max_length=NAME_CHARS, widget=forms.TextInput({"placeholder": "gpu"}))

    def __init__(self, backend: str, server_url: str, data: Any) -> None:
        super().__init__(data, initial={"server_url": server_url})
        self.add_backend(backend)

    def groups(self) -> dict[str, list[forms.BoundField]]:
        (title, first), *rest = self._settings_form.GROUPS.items() or [("Pool", ())]
        return self.grouped({title: ("name", *first), **dict(rest)})


def _setting(name: str, label: str, help_text: str) -> forms.IntegerField:
    (low, high), required = Pool.RANGES[name], name not in Pool.OPTIONAL
    widget = forms.NumberInput({} if required else {"placeholder": "No limit"})
    return forms.IntegerField(
        label=label, min_value=low, max_value=high, help_text=help_text, required=required, widget=widget
    )


def _possible_submitters(caller: Caller, pool: Pool) -> QuerySet[User]:
    users = User.objects.filter(is_active=True).order_by("username")
    if pool.owner is None:
        return users.filter(is_superuser=False)
    colleagues = Q(is_superuser=True) | Q(memberships__project__in=projects(caller))
    return users.filter(colleagues).exclude(pk=pool.owner.pk).distinct()


class PoolForm(EditForm, _WithBackend):
    access = forms.ChoiceField(label="Who may submit", choices=Pool.Access.choices)
    submitters = forms.ModelMultipleChoiceField(
        User.objects.none(),
        label="Listed users",
        required=False,
        widget=forms.CheckboxSelectMultiple,
    )
    period_seconds = _setting(
        "period_seconds", "Period, in seconds", "Interruptible jobs that do not all fit each get a turn in it."
    )
    cycle_seconds = _setting(
        "cycle_seconds", "A cycle job's time, in seconds", "Counted from the start of the job's process."
    )
    cycle_share_percent = _setting(
        "cycle_share_percent",
        "Cycle jobs' share, in percent",
        "The largest part of a period for which cycle jobs may keep other jobs waiting.",
    )
    dedicated_gpus = _setting(
        "dedicated_gpus", "GPUs for dedicated jobs", "The most GPUs that all dedicated jobs may use at once."
    )
    user_gpus = _setting("user_gpus", "GPUs for each user", "The most GPUs that one user's jobs may use at once.")
    max_time_seconds = _setting(
        "max_time_seconds", "Longest job, in seconds", "A job without a time limit gets this one. More is refused."
    )
    grace_seconds = _setting(
        "grace_seconds", "Grace period, in seconds", "How long a task that is stopped has between SIGTERM and SIGKILL."
    )
    lease_seconds = _setting(
        "lease_seconds", "Lease, in seconds", "How long a task that has retries left runs on without the server."
    )
    stop_idle_minutes = _setting(
        "stop_idle_minutes",
        "Stop idle jobs after, in minutes",
        "A job fails once all its GPUs have been idle for this long.",
    )
    check_hours = _setting("check_hours", "Hours between checks", "How often idle GPUs are benchmarked. 0 means never.")
    check_seconds = _setting("check_seconds", "A check's length, in seconds", "Changing it starts new baselines.")
    cordons_slow_gpus = forms.BooleanField(
        label="Cordon slow GPUs",
        help_text="Cordon a GPU that is over 10% slow twice in a row. Otherwise there is only a warning.",
        required=False,
    )
    price = forms.DecimalField(
        label=f"Price of a GPU-hour, in {settings.CURRENCY}",
        help_text="A change counts from the start of today. The first price also counts for earlier days.",
        required=False,
        min_value=0,
        max_digits=Price.DIGITS,
        decimal_places=Price.DECIMALS,
    )
    runs_images_on_host = forms.BooleanField(
        label="Run image tasks on the host",
        help_text="A task that names an image then runs without it. Otherwise it needs a node with podman or Docker.",
        required=False,
    )
    registry = forms.CharField(
        label="Registry for baked images",
        help_text="For --environment=fast-bakery. Without one, each node builds the environment.",
        required=False,
        widget=forms.TextInput({"placeholder": "registry.example.com/team"}),
    )
    base_image = forms.CharField(label="Base image", help_text="Baked images are made from it.", required=False)

    def __init__(self, caller: Caller, pool: Pool, data: Any) -> None:
        initial = {name: getattr(pool, name) for name in ("access", *_HEALTH, *_IMAGES, *Pool.RANGES)}
        initial["price"] = None if pool.price is None else f"{pool.price.normalize():f}"
        users = _possible_submitters(caller, pool)
        offered = pool.submitters.filter(pk__in=users)
        # These users stay listed, although the form has no checkbox for them.
        self._other_submitters = pool.submitters.exclude(pk__in=offered)
        initial |= {"submitters": offered, **pool.backend_settings}
        super().__init__(data, initial=initial | {f"quota_{one.project_id}": one.gpus for one in pool.quotas.all()})
        self.add_backend(pool.backend)
        cast(forms.ChoiceField, self.fields["access"]).choices = list(pool.access_choices.items())
        cast(forms.ModelMultipleChoiceField, self.fields["submitters"]).queryset = users
        if not pool.kind.needs_leases:
            del self.fields["lease_seconds"]
        for name in (*_TURNS, *_HEALTH, *_IMAGES) if pool.is_engine else ():
            del self.fields[name]
        self._projects = {f"quota_{project.pk}": project for project in projects(caller)}
        for name, project in self._projects.items():
            self.fields[name] = _setting("dedicated_gpus", project.name, "")

    def groups(self) -> dict[str, list[forms.BoundField]]:
        names = {
            "Access": ["access", "submitters"],
            "Sharing": [*_TURNS, "dedicated_gpus", "user_gpus"],
            "Stopping": ["max_time_seconds", "grace_seconds", "lease_seconds", "stop_idle_minutes"],
            "GPU health": _HEALTH,
            "Cost": ["price"],
            "Images": _IMAGES,
            "GPU quota of each project": list(self._projects),
        }
        return self.grouped({**self._settings_form.GROUPS, **names})

    def changes(self) -> dict[str, Any]:
        values = super().changes()
        if "submitters" in values:
            values["submitters"] = [*values["submitters"], *self._other_submitters]
        quotas = {project: values.pop(name) for name, project in self._projects.items() if name in values}
        of_backend = {name: value for name, value in self.cleaned_data["settings"].items() if self.is_changed(name)}
        return values | {"quotas": quotas, "settings": of_backend}


class CordonForm(forms.Form):
    cordon = forms.ChoiceField(choices=Node.Cordon.choices, required=False)
    reason = forms.CharField(max_length=Node.REASON_CHARS, required=False)


class DefaultPoolForm(EditForm):
    pool = forms.ModelChoiceField(
        Pool.objects.order_by("name"),
        label="Default pool",
        to_field_name="name",
        required=False,
        empty_label="Any permitted pool that fits",
    )
