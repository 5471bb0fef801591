from django.contrib.auth.validators import UnicodeUsernameValidator
from rest_framework import serializers

from pooldeck_server.core.api.base import Input
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.accounts.models import (
    MAX_TOKEN_DAYS,
    UNIX_ACCOUNT,
    Membership,
    Project,
    Role,
    Token,
    User,
)


class UserSerializer(serializers.ModelSerializer):
    is_admin = serializers.BooleanField(source="is_superuser")
    roles = serializers.SerializerMethodField(help_text="The user's role, by project.")

    class Meta:
        model = User
        fields = ["username", "is_admin", "is_active", "is_service", "email", "unix_account", "roles"]

    def get_roles(self, user: User) -> dict[str, str]:
        caller = caller_of(self.context["request"])
        return {one.project.name: one.role for one in user.memberships.all() if caller.role_in(one.project_id)}


class UserFields(Input):
    email = serializers.EmailField(required=False, allow_blank=True, max_length=254)
    is_admin = serializers.BooleanField(required=False)
    unix_account = serializers.CharField(required=False, allow_blank=True, validators=[UNIX_ACCOUNT])


class NewUser(UserFields):
    username = serializers.CharField(max_length=150, validators=[UnicodeUsernameValidator()])
    is_service = serializers.BooleanField(required=False)


class UserChanges(UserFields):
    is_active = serializers.BooleanField(required=False, help_text="False also ends the user's sessions and tokens.")


class ProjectSerializer(serializers.ModelSerializer):
    id = serializers.UUIDField(source="uuid")
    role = serializers.SerializerMethodField(help_text="Your role in the project.")

    class Meta:
        model = Project
        fields = ["id", "name", "role", "created_at"]

    def get_role(self, project: Project) -> str | None:
        return caller_of(self.context["request"]).role_in(project.pk)


class NewName(Input):
    name = serializers.CharField()


class MemberSerializer(serializers.ModelSerializer):
    username = serializers.CharField(source="user.username")

    class Meta:
        model = Membership
        fields = ["username", "role"]


class NewRole(Input):
    role = serializers.ChoiceField(Role.choices)


class TokenSerializer(serializers.ModelSerializer):
    project = serializers.CharField(source="project.name", default=None, allow_null=True)

    class Meta:
        model = Token
        fields = ["id", "name", "hint", "created_at", "expires_at", "last_used_at", "project", "is_read_only"]


class TokenOwner(Input):
    username = serializers.CharField(required=False, max_length=150, help_text="For admins. Default: you.")


class NewToken(TokenOwner):
    project = serializers.CharField(required=False, max_length=100, help_text="The only project that it opens.")
    is_read_only = serializers.BooleanField(required=False)
    name = serializers.CharField(max_length=100)
    days = serializers.IntegerField(min_value=1, max_value=MAX_TOKEN_DAYS, required=False)


class IssuedTokenSerializer(serializers.Serializer):
    id = serializers.IntegerField()
    token = serializers.CharField(help_text="Shown only this once.")
    expires_at = serializers.DateTimeField(allow_null=True)


class NewSignInLink(Input):
    username = serializers.CharField(required=False, help_text="Whom to sign in; only admins may set it. Default: you.")
    run = serializers.CharField(required=False, help_text="The id or number of a run whose page the link opens.")


class LinkSerializer(serializers.Serializer):
    url = serializers.URLField()
