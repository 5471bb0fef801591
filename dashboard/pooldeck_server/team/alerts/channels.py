"""Sends a group of alerts to one recipient as a single e-mail or webhook call."""

import html
import http.client
import json
import smtplib
import urllib.error
import urllib.request
from collections.abc import Sequence
from typing import Any

from django.conf import settings
from django.core.mail import EmailMessage
from django.core.mail.backends.smtp import EmailBackend

from pooldeck.protocol.units import counted
from pooldeck_server.core.errors import Conflict
from pooldeck_server.team.alerts.models import Alert, Recipient
from pooldeck_server.team.secrets import cipher

TIMEOUT_SECONDS = 10
# Together with `raising.TEXT_CHARS`, this keeps a message well within Slack's 40,000 characters.
MAX_LISTED_ALERTS = 10
NO_MAIL = "This server cannot send e-mail. An admin sets POOLDECK_SMTP_URL and POOLDECK_MAIL_FROM, and restarts it."


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects. urllib would follow one with a GET, whose success would look like a delivery."""

    def redirect_request(self, *_: Any) -> None:
        return None


def send(recipient: Recipient, alerts: Sequence[Alert]) -> None:
    """Send the alerts, or raise Conflict with the cause if the other side does not accept them."""
    base = settings.PUBLIC_URL or recipient.server_url
    if recipient.channel == Recipient.Channel.EMAIL:
        _mail(recipient.name, alerts, base)
    else:
        _post(recipient, alerts, base)


def _overflow_note(alerts: Sequence[Alert], base: str) -> list[str]:
    more = len(alerts) - MAX_LISTED_ALERTS
    return [f"And {counted(more, 'more alert')}: {base}/settings/alerts/"] if more > 0 else []


def _mail(address: str, alerts: Sequence[Alert], base: str) -> None:
    if not settings.SMTP:
        raise Conflict(NO_MAIL)
    subject = alerts[0].title + (f", and {counted(len(alerts) - 1, 'more alert')}" if len(alerts) > 1 else "")
    parts = [f"{alert.title}\n{alert.text}\n{base}{alert.path}" for alert in alerts[:MAX_LISTED_ALERTS]]
    body = "\n\n".join([*parts, *_overflow_note(alerts, base), f"-- \nTo change what you get: {base}/settings/alerts/"])
    backend = EmailBackend(**settings.SMTP, timeout=TIMEOUT_SECONDS)
    headers = {"Auto-Submitted": "auto-generated"}
    try:
        EmailMessage(
            f"[Pooldeck] {subject}", body, settings.MAIL_FROM, [address], connection=backend, headers=headers
        ).send()
    except (smtplib.SMTPException, OSError) as error:
        raise Conflict(f"The mail server did not take it: {str(error)[:200]}. Check POOLDECK_SMTP_URL.") from None
    except ValueError:
        # The original error might quote a part of the password.
        raise Conflict("This address, POOLDECK_MAIL_FROM or the mail server's login cannot be encoded.") from None


def _escape_for_chat(text: str) -> str:
    """Escape text for chat. Slack reads <…> as a link or mention, and others also read @name and Markdown links."""
    return html.escape(text, quote=False).replace("@", "@\u200b").replace("](", "]\u200b(")


def _post(recipient: Recipient, alerts: Sequence[Alert], base: str) -> None:
    if (url := cipher.decrypt(recipient.encrypted_url)) is None:
        raise Conflict("Its URL was stored under another secret key. Remove the webhook and add it again.")
    parts = [
        f"*{_escape_for_chat(alert.title)}*\n{_escape_for_chat(alert.text)}\n{base}{alert.path}"
        for alert in alerts[:MAX_LISTED_ALERTS]
    ]
    content: dict[str, Any] = {"text": "\n\n".join([*parts, *_overflow_note(alerts, base)])}
    # Some chat services refuse a key that they do not know, so it is left out where it can be.
    if events := [alert.event for alert in alerts if alert.event]:
        content["events"] = events
    body = json.dumps(content).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", "User-Agent": "Pooldeck"})
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as answer:
        answer.close()
        raise Conflict(f"{recipient.name} answered with status {answer.code}. Check the webhook's URL.") from None
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else type(error).__name__
        raise Conflict(f"{recipient.name} could not be reached: {cause}.") from None
