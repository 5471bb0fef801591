"""Users, projects and tokens."""

from django.db.models import QuerySet
from django.urls import reverse
from drf_spectacular.utils import extend_schema
from rest_framework import mixins
from rest_framework.decorators import action, api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.accounts import actions, selectors
from pooldeck_server.accounts.links import sign_in_path
from pooldeck_server.accounts.models import Project, Token, User
from pooldeck_server.api.authentication import caller_of
from pooldeck_server.api.base import NAME_IN_URL, NUMBER_IN_URL, CallerViewSet, absolute_url
from pooldeck_server.api.shapes import accounts as shapes
from pooldeck_server.runs import selectors as runs


@extend_schema(responses=shapes.UserSerializer)
@api_view(["GET"])
def me(request: Request) -> Response:
    """The user whom the token acts for."""
    return Response(shapes.UserSerializer(caller_of(request).user).data)


@extend_schema(request=shapes.NewSignInLink, responses={201: shapes.LinkSerializer})
@api_view(["POST"])
def sign_in_links(request: Request) -> Response:
    """Make a link that signs a browser in, once."""
    caller, wish = caller_of(request), shapes.NewSignInLink.read(request.data)
    if "username" in wish:
        caller.require_admin()
    user = selectors.user_named(wish["username"]) if "username" in wish else caller.user
    landing = reverse("run", args=[runs.run(caller, wish["run"]).pk]) if "run" in wish else ""
    return Response(
        {"url": absolute_url(request, sign_in_path(actions.create_sign_in_link(caller, user), landing))}, 201
    )


class UserViewSet(mixins.ListModelMixin, CallerViewSet):
    """For admins."""

    queryset = User.objects.none()
    serializer_class = shapes.UserSerializer

    def get_queryset(self) -> QuerySet[User]:
        return selectors.users(self.caller).order_by("-pk")

    @extend_schema(request=shapes.NewUser)
    def create(self, request: Request) -> Response:
        user = actions.create_user(self.caller, **shapes.NewUser.read(request.data))
        return Response(self.get_serializer(user).data, 201)


class ProjectViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, CallerViewSet):
    queryset = Project.objects.none()
    serializer_class = shapes.ProjectSerializer
    lookup_field = "name"
    lookup_value_regex = NAME_IN_URL

    def get_queryset(self) -> QuerySet[Project]:
        return selectors.projects(self.caller).order_by("-pk")

    def get_object(self) -> Project:
        return selectors.project_named(self.caller, self.kwargs["name"])

    @extend_schema(request=shapes.NewName)
    def create(self, request: Request) -> Response:
        project = actions.create_project(self.caller, **shapes.NewName.read(request.data))
        return Response(self.get_serializer(project).data, 201)

    @extend_schema(responses=shapes.MemberSerializer(many=True))
    @action(detail=True, serializer_class=shapes.MemberSerializer)
    def members(self, request: Request, name: str) -> Response:
        return self.paged(self.get_object().memberships.select_related("user").order_by("-pk"))

    @extend_schema(methods=["PUT"], request=shapes.NewRole, responses={204: None})
    @action(detail=True, methods=["PUT", "DELETE"], url_path="members/(?P<username>[^/]+)")
    def member(self, request: Request, name: str, username: str) -> Response:
        """Give a user a role in the project, or take it away."""
        role = shapes.NewRole.read(request.data)["role"] if request.method == "PUT" else None
        actions.set_role(self.caller, self.get_object(), username, role)
        return Response(status=204)


class TokenViewSet(mixins.ListModelMixin, CallerViewSet):
    """The caller's own tokens."""

    queryset = Token.objects.none()
    serializer_class = shapes.TokenSerializer
    lookup_value_regex = NUMBER_IN_URL

    def get_queryset(self) -> QuerySet[Token]:
        return selectors.tokens(self.caller)

    @extend_schema(request=shapes.NewToken, responses={201: shapes.IssuedTokenSerializer})
    def create(self, request: Request) -> Response:
        token, secret = actions.create_token(self.caller, **shapes.NewToken.read(request.data))
        return Response({"id": token.pk, "token": secret, "expires_at": token.expires_at}, 201)

    def destroy(self, request: Request, pk: str) -> Response:
        actions.revoke_token(self.caller, int(pk))
        return Response(status=204)
