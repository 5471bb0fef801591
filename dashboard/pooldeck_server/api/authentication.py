from typing import Any

from django.conf import settings
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework import authentication, exceptions, permissions
from rest_framework.request import Request

from pooldeck_server.accounts.caller import Caller
from pooldeck_server.pools.models import Node
from pooldeck_server.runs.identity import Identity, identify
from pooldeck_server.runs.task_tokens import EngineJob


class BearerAuthentication(authentication.BaseAuthentication):
    """`request.auth` is a Caller, a Node, a JoinToken or an EngineJob."""

    def authenticate(self, request: Request) -> tuple[Any, Identity] | None:
        header = authentication.get_authorization_header(request)
        if not header:
            return None
        identity = identify(header)
        if identity is None:
            raise exceptions.AuthenticationFailed(
                "That token is unknown, expired or revoked. Make a new one in the dashboard."
            )
        return getattr(identity, "user", None), identity

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class PageAuthentication(authentication.SessionAuthentication):
    def authenticate(self, request: Request) -> tuple[Any, Caller] | None:
        found = super().authenticate(request)
        return (found[0], Caller(found[0])) if found else None


class IsCaller(permissions.BasePermission):
    message = "A node's, runner's or join token cannot do that. Use a user's token."

    def has_permission(self, request: Request, view: Any) -> bool:
        return isinstance(request.auth, Caller)


class IsNode(permissions.BasePermission):
    message = "Only a node's credential can do that."

    def has_permission(self, request: Request, view: Any) -> bool:
        return isinstance(request.auth, Node)


class IsRunner(permissions.BasePermission):
    message = "Only a runner's token can do that."

    def has_permission(self, request: Request, view: Any) -> bool:
        return isinstance(request.auth, EngineJob)


class HasAnyToken(permissions.BasePermission):
    def has_permission(self, request: Request, view: Any) -> bool:
        return request.auth is not None


def caller_of(request: Request) -> Caller:
    """Behind `IsCaller`."""
    identity: Any = request.auth
    return identity


class BearerScheme(OpenApiAuthenticationExtension):
    target_class = BearerAuthentication
    name = "token"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


class PageScheme(OpenApiAuthenticationExtension):
    target_class = PageAuthentication
    name = "session"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "apiKey", "in": "cookie", "name": settings.SESSION_COOKIE_NAME}
