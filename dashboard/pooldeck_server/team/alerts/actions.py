import re
from collections.abc import Collection
from datetime import datetime, timedelta
from urllib.parse import urlsplit

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db import transaction

from pooldeck_server.core import database, locks
from pooldeck_server.core.errors import Conflict, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project
from pooldeck_server.team.alerts import channels, sending
from pooldeck_server.team.alerts.models import Alert, Kind, Recipient
from pooldeck_server.team.secrets import cipher

MAX_PERSONAL_RECIPIENTS = 3
MAX_SHARED_RECIPIENTS = 100
ADDRESS_CHARS = 2000
TEST_PAUSE = timedelta(seconds=10)


@transaction.atomic
def add_recipient(
    caller: Caller,
    address: str,
    server_url: str,
    *,
    kinds: Collection[str] | None = None,
    is_shared: bool = False,
    project: Project | None = None,
) -> Recipient:
    """Add an e-mail address or a webhook URL. A webhook, or a recipient with a project, is always shared."""
    caller.require_whole_account()
    recipient = _recipient_for(address.strip())
    if is_shared or project or recipient.channel == Recipient.Channel.WEBHOOK:
        caller.require_admin()
    else:
        recipient.user = caller.user
    if kinds is None:
        kinds = [kind for kind in Kind if kind != Kind.NODE_UNHEALTHY or (caller.is_admin and not project)]
        kinds.remove(Kind.ALIAS_MOVED)
    if Kind.NODE_UNHEALTHY in kinds:
        caller.require_admin()
    if not kinds:
        raise Refused("Choose at least one kind of alert.")
    recipient.kinds = [kind for kind in Kind.values if kind in kinds]
    recipient.project, recipient.server_url = project, server_url

    locks.hold_named("recipients")
    others = list(Recipient.objects.filter(user=recipient.user))
    same = next((one for one in others if one.project == project and _target(one) == _target(recipient)), None)
    if same:
        same.kinds = recipient.kinds
        same.save(update_fields=["kinds"])
        return same
    if len(others) >= (most := MAX_PERSONAL_RECIPIENTS if recipient.user else MAX_SHARED_RECIPIENTS):
        raise Conflict(f"There can be {most} such recipients. Remove one first.")
    recipient.save()
    return recipient


def _target(recipient: Recipient) -> str | None:
    return cipher.decrypt(recipient.encrypted_url) if recipient.encrypted_url else recipient.name.lower()


def _recipient_for(address: str) -> Recipient:
    """Validate an address and build its recipient. Errors never quote the address, which may contain a secret."""
    if re.match("https?://", address, re.IGNORECASE):
        try:
            url = urlsplit(address)
            is_usable = url.hostname and url.port != 0 and "@" not in url.netloc
        except ValueError:
            is_usable = False
        if not (is_usable and re.fullmatch(f"[!-~]{{1,{ADDRESS_CHARS}}}", address)):
            raise Refused(f"A webhook's URL has a host, no login, no spaces and up to {ADDRESS_CHARS:,} characters.")
        return Recipient(channel=Recipient.Channel.WEBHOOK, name=url.netloc, encrypted_url=cipher.encrypt(address))
    try:
        validate_email(address)
    except ValidationError:
        raise Refused("Give one e-mail address, or a webhook's URL that starts with https://.") from None
    if not settings.SMTP:
        raise Conflict(channels.NO_MAIL)
    return Recipient(channel=Recipient.Channel.EMAIL, name=address)


def remove_recipient(recipient: Recipient) -> None:
    """Delete a recipient. Get it from `selectors.recipient`, which checks the caller's access."""
    recipient.delete()


def send_test(caller: Caller, recipient: Recipient, now: datetime) -> None:
    """Send a test alert now, so that the caller sees any error. Success ends the backoff from earlier failures."""
    row = Recipient.objects.filter(pk=recipient.pk)
    if not row.exclude(tested_at__gt=now - TEST_PAUSE).update(tested_at=now):
        raise Conflict(f"A test was tried a moment ago. Wait {TEST_PAUSE.seconds} s.")
    alert = Alert(title="A test of Pooldeck's alerts", text=f"{caller.user} asked for it.", path="/settings/alerts/")
    database.release_connection()
    channels.send(recipient, [alert])
    with transaction.atomic():
        if row.filter(failures__gt=0).update(quiet_until=now, failures=0, trouble=""):
            sending.send_soon(row.get(), now)
    row.update(last_sent_at=now)
