from django.db.models import Q, QuerySet

from pooldeck_server.core.database import first_or_404
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.alerts.models import Delivery, Recipient


def recipients(caller: Caller) -> QuerySet[Recipient]:
    caller.require_whole_account()
    visible = Q(user=caller.user) | Q(user=None) if caller.is_admin else Q(user=caller.user)
    return Recipient.objects.filter(visible).select_related("project", "user").order_by("-pk")


def recipient(caller: Caller, number: int) -> Recipient:
    missing = "You have no such recipient. `pooldeck alerts list` shows yours."
    return first_or_404(recipients(caller).filter(pk=number), missing)


def deliveries(caller: Caller) -> QuerySet[Delivery]:
    own = Delivery.objects.filter(recipient__in=recipients(caller))
    return own.select_related("alert", "recipient").order_by("-pk")
