from typing import Any

from django.apps import AppConfig


def _signed_in(request: Any, user: Any, **_: Any) -> None:
    from pooldeck_server.team.audit.recording import Kind, record

    way = getattr(request, "signed_in_by", "password")
    record(user, Kind.SIGN_IN, f"Signed in by {way}, from {request.META.get('REMOTE_ADDR', '')}.")


def _failed(credentials: dict[str, str], request: Any = None, **_: Any) -> None:
    from pooldeck_server.team.accounts.models import User
    from pooldeck_server.team.audit.recording import Kind, record

    # An unknown name is left out, since it may be a password in the wrong field.
    user = User.objects.filter(username__iexact=credentials.get("username", "")).first()
    record(user, Kind.SIGN_IN, f"Gave a wrong password, from {request.META.get('REMOTE_ADDR', '') if request else ''}.")


class AuditConfig(AppConfig):
    name = "pooldeck_server.team.audit"

    def ready(self) -> None:
        from django.contrib.auth import signals

        signals.user_logged_in.connect(_signed_in)
        signals.user_login_failed.connect(_failed)
