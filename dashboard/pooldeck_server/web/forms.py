from typing import Any

from django import forms
from django.contrib.auth.validators import UnicodeUsernameValidator

from pooldeck.benchmark import DEFAULT_DIM, DEFAULT_SECONDS, DTYPES, MAX_DIM, MAX_SECONDS, MIN_DIM
from pooldeck.protocol.jobs import HIGHEST_PRIORITY
from pooldeck.protocol.names import NAME_CHARS
from pooldeck_server.accounts.caller import Caller
from pooldeck_server.accounts.models import UNIX_ACCOUNT, Project, Role, User
from pooldeck_server.accounts.selectors import projects
from pooldeck_server.pools.models import Node, Pool


class NameForm(forms.Form):
    name = forms.CharField(max_length=NAME_CHARS)


class BenchmarkForm(forms.Form):
    dim = forms.IntegerField(
        label="Size",
        initial=DEFAULT_DIM,
        min_value=MIN_DIM,
        max_value=MAX_DIM,
        help_text="The tensor's rows and columns. On a CPU, 1000 is livelier.",
    )
    seconds = forms.IntegerField(initial=DEFAULT_SECONDS, min_value=1, max_value=MAX_SECONDS)
    dtype = forms.ChoiceField(label="Number format", choices=[(dtype, dtype) for dtype in DTYPES])
    project = forms.ChoiceField(initial=Project.DEFAULT_NAME)

    def __init__(self, caller: Caller, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        names = [project.name for project in projects(caller) if caller.has_role(project.pk, Role.MEMBER)]
        self.fields["project"].choices = [(name, name) for name in names]  # type: ignore[attr-defined]
        self.has_project = bool(names)


def _setting(name: str, label: str, help_text: str, required: bool = True) -> forms.IntegerField:
    low, high = Pool.RANGES[name]
    widget = forms.NumberInput({} if required else {"placeholder": "No limit"})
    return forms.IntegerField(
        label=label, min_value=low, max_value=high, help_text=help_text, required=required, widget=widget
    )


class PoolForm(forms.Form):
    access = forms.ChoiceField(label="Who may submit", choices=Pool.Access.choices)
    submitters = forms.ModelMultipleChoiceField(
        User.objects.filter(is_active=True, is_superuser=False).order_by("username"),
        label="Listed users",
        required=False,
        widget=forms.CheckboxSelectMultiple,
    )
    period_seconds = _setting(
        "period_seconds", "Period, in seconds", "Interruptible jobs that do not all fit each get a turn in it."
    )
    cycle_seconds = _setting("cycle_seconds", "A cycle job's time, in seconds", "From the start of its process.")
    cycle_share_percent = _setting(
        "cycle_share_percent",
        "Cycle jobs' share, in percent",
        "The most of a period in which they keep others waiting.",
    )
    dedicated_gpus = _setting(
        "dedicated_gpus", "GPUs for dedicated jobs", "The most that they may hold together.", required=False
    )
    grace_seconds = _setting(
        "grace_seconds", "Grace period, in seconds", "How long a task that is stopped has between SIGTERM and SIGKILL."
    )
    lease_seconds = _setting(
        "lease_seconds", "Lease, in seconds", "How long a task that has retries left runs on without the server."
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

    def __init__(self, pool: Pool, data: Any) -> None:
        initial = {
            name: getattr(pool, name)
            for name in ("access", "runs_images_on_host", "registry", "base_image", *Pool.RANGES)
        }
        initial["submitters"] = pool.submitters.all()
        super().__init__(data, initial=initial | {f"quota_{one.project_id}": one.gpus for one in pool.quotas.all()})
        self._projects = {f"quota_{project.pk}": project for project in Project.objects.order_by("name")}
        for name, project in self._projects.items():
            self.fields[name] = _setting("dedicated_gpus", project.name, "", required=False)

    def groups(self) -> dict[str, list[forms.BoundField]]:
        names = {
            "Access": ["access", "submitters"],
            "Sharing": ["period_seconds", "cycle_seconds", "cycle_share_percent", "dedicated_gpus"],
            "Stopping": ["grace_seconds", "lease_seconds"],
            "Images": ["registry", "base_image", "runs_images_on_host"],
            "GPU quota of each project": list(self._projects),
        }
        return {title: [self[name] for name in group] for title, group in names.items()}

    def clean(self) -> dict[str, Any]:
        values = self.cleaned_data
        quotas = {project: values.pop(name, None) for name, project in self._projects.items()}
        return values | {"quotas": quotas}


class CordonForm(forms.Form):
    cordon = forms.ChoiceField(choices=Node.Cordon.choices, required=False)
    reason = forms.CharField(max_length=Node.REASON_CHARS, required=False)


class PriorityForm(forms.Form):
    priority = forms.IntegerField(min_value=-HIGHEST_PRIORITY, max_value=HIGHEST_PRIORITY)


class TokenForm(forms.Form):
    name = forms.CharField(max_length=100, widget=forms.TextInput({"placeholder": "laptop"}))
    days = forms.TypedChoiceField(
        label="Expires",
        choices=[("", "Never"), (7, "In 7 days"), (90, "In 90 days"), (365, "In a year")],
        coerce=int,
        empty_value=None,
        required=False,
    )


class UserRightsForm(forms.Form):
    unix_account = forms.CharField(
        required=False,
        validators=[UNIX_ACCOUNT],
        help_text="Isolated nodes run this user's tasks under it; otherwise as an unprivileged account.",
    )
    is_admin = forms.BooleanField(label="Admin of this server", required=False)


class EditUserForm(UserRightsForm):
    is_active = forms.BooleanField(label="May sign in and use tokens", required=False)


class NewUserForm(UserRightsForm):
    field_order = ["username", "project", "role"]

    username = forms.CharField(max_length=150, validators=[UnicodeUsernameValidator()])
    project = forms.ModelChoiceField(
        Project.objects.order_by("name"),
        to_field_name="name",
        initial=Project.DEFAULT_NAME,
        required=False,
        empty_label="None",
    )
    role = forms.ChoiceField(choices=Role.choices, initial=Role.MEMBER)


class MemberForm(forms.Form):
    username = forms.CharField(max_length=150)
    role = forms.ChoiceField(choices=Role.choices, initial=Role.MEMBER)


class DefaultPoolForm(forms.Form):
    pool = forms.ModelChoiceField(
        Pool.objects.order_by("name"),
        label="Default pool",
        to_field_name="name",
        required=False,
        empty_label="Any permitted pool that fits",
    )
