from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins
from rest_framework.decorators import action, api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.core.api.base import NAME_IN_URL, NUMBER_IN_URL
from pooldeck_server.team.accounts import actions, selectors, serializers
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.accounts.models import Project, Token, User
from pooldeck_server.team.accounts.viewsets import CallerViewSet


@extend_schema(responses=serializers.UserSerializer)
@api_view(["GET"])
def me(request: Request) -> Response:
    """Return the user that the token belongs to."""
    return Response(serializers.UserSerializer(caller_of(request).user, context={"request": request}).data)


class UserViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, CallerViewSet):
    """List, create and change users. Only admins may do this."""

    queryset = User.objects.none()
    serializer_class = serializers.UserSerializer
    lookup_field = "username"
    lookup_value_regex = NAME_IN_URL

    def get_queryset(self) -> QuerySet[User]:
        return selectors.users(self.caller).prefetch_related("memberships__project").order_by("-pk")

    def get_object(self) -> User:
        self.caller.require_admin()
        return selectors.user_named(self.kwargs["username"])

    @extend_schema(request=serializers.UserChanges)
    def partial_update(self, request: Request, username: str) -> Response:
        actions.update_user(self.caller, user := self.get_object(), **serializers.UserChanges.read(request.data))
        return Response(self.get_serializer(user).data)

    @extend_schema(request=serializers.NewUser)
    def create(self, request: Request) -> Response:
        user = actions.create_user(self.caller, **serializers.NewUser.read(request.data))
        return Response(self.get_serializer(user).data, 201)


class ProjectViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, CallerViewSet):
    queryset = Project.objects.none()
    serializer_class = serializers.ProjectSerializer
    lookup_field = "name"
    lookup_value_regex = NAME_IN_URL

    def get_queryset(self) -> QuerySet[Project]:
        return selectors.projects(self.caller).order_by("-pk")

    def get_object(self) -> Project:
        return selectors.project_named(self.caller, self.kwargs["name"])

    @extend_schema(request=serializers.NewName)
    def create(self, request: Request) -> Response:
        project = actions.create_project(self.caller, **serializers.NewName.read(request.data))
        return Response(self.get_serializer(project).data, 201)

    @extend_schema(responses=serializers.MemberSerializer(many=True))
    @action(detail=True, serializer_class=serializers.MemberSerializer)
    def members(self, request: Request, name: str) -> Response:
        return self.paged(self.get_object().memberships.select_related("user").order_by("-pk"))

    @extend_schema(methods=["PUT"], request=serializers.NewRole, responses={204: None})
    @action(detail=True, methods=["PUT", "DELETE"], url_path="members/(?P<username>[^/]+)")
    def member(self, request: Request, name: str, username: str) -> Response:
        """Give a user a role in the project, or remove the user from it."""
        role = serializers.NewRole.read(request.data)["role"] if request.method == "PUT" else None
        actions.set_role(self.caller, self.get_object(), username, role)
        return Response(status=204)


@extend_schema_view(list=extend_schema(parameters=[serializers.TokenOwner]))
class TokenViewSet(mixins.ListModelMixin, CallerViewSet):
    """List, create and revoke your own tokens. An admin can also see and revoke others', and make a service's."""

    queryset = Token.objects.none()
    serializer_class = serializers.TokenSerializer
    lookup_value_regex = NUMBER_IN_URL

    def get_queryset(self) -> QuerySet[Token]:
        return selectors.tokens(self.caller, **serializers.TokenOwner.read_known(self.request.query_params))

    @extend_schema(request=serializers.NewToken, responses={201: serializers.IssuedTokenSerializer})
    def create(self, request: Request) -> Response:
        token, secret = actions.create_token(self.caller, **serializers.NewToken.read(request.data))
        return Response({"id": token.pk, "token": secret, "expires_at": token.expires_at}, 201)

    def destroy(self, request: Request, pk: str) -> Response:
        actions.revoke_token(self.caller, int(pk))
        return Response(status=204)
