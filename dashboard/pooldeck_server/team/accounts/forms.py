from django import forms
from django.contrib.auth.validators import UnicodeUsernameValidator

from pooldeck.protocol.names import NAME_CHARS
from pooldeck_server.core.pages.editing import EditForm
from pooldeck_server.team.accounts.models import UNIX_ACCOUNT, Project, Role


class NameForm(forms.Form):
    name = forms.CharField(max_length=NAME_CHARS)


class TokenForm(forms.Form):
    name = forms.CharField(max_length=100, widget=forms.TextInput({"placeholder": "laptop"}))
    days = forms.TypedChoiceField(
        label="Expires",
        choices=[("", "Never"), (7, "In 7 days"), (90, "In 90 days"), (365, "In a year")],
        coerce=int,
        empty_value=None,
        required=False,
    )
    project = forms.CharField(label="Only for the project", required=False, max_length=NAME_CHARS)
    is_read_only = forms.BooleanField(label="Only for reading", required=False)


class UserRightsForm(forms.Form):
    email = forms.EmailField(
        label="E-mail", required=False, max_length=254, help_text="Sign-on finds the account by it."
    )
    unix_account = forms.CharField(
        required=False,
        validators=[UNIX_ACCOUNT],
        help_text="Isolated nodes run this user's tasks under it; otherwise as an unprivileged account.",
    )
    is_admin = forms.BooleanField(label="Admin of this server", required=False)


class EditUserForm(EditForm, UserRightsForm):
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
