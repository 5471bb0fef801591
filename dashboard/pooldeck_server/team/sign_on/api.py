from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import api_view, authentication_classes, permission_classes
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.core.api.base import Input
from pooldeck_server.team.sign_on import actions


class NewLogin(Input):
    machine = serializers.CharField(max_length=60)


class LoginSecret(Input):
    secret = serializers.CharField(max_length=100)


class LoginSerializer(serializers.Serializer):
    code = serializers.CharField(help_text="The user confirms this at /sign-in/device/.")
    secret = serializers.CharField()


class LoginTokenSerializer(serializers.Serializer):
    token = serializers.CharField(allow_null=True)


@extend_schema(request=NewLogin, responses=LoginSerializer)
@api_view(["POST"])
@authentication_classes([])
@permission_classes([])
def logins(request: Request) -> Response:
    """Begin a sign-in from a terminal. This needs no token."""
    login, secret = actions.begin_login(
        NewLogin.read(request.data)["machine"], request.META.get("REMOTE_ADDR", ""), timezone.now()
    )
    return Response({"code": login.code, "secret": secret})


@extend_schema(request=LoginSecret, responses=LoginTokenSerializer)
@api_view(["POST"])
@authentication_classes([])
@permission_classes([])
def login_token(request: Request) -> Response:
    """Return the new token once its user has confirmed the code, and null until then."""
    return Response({"token": actions.token_of_login(LoginSecret.read(request.data)["secret"], timezone.now())})
