from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

from django import forms
from django.conf import settings
from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.http import url_has_allowed_host_and_scheme
from rest_framework.exceptions import ValidationError

from pooldeck.errors import PooldeckError
from pooldeck_server.core.api.base import Input
from pooldeck_server.core.api.exceptions import detail_of
from pooldeck_server.core.errors import Forbidden, Refused, page_message
from pooldeck_server.core.pages.editing import EditForm

PAGE_ROWS = 50


def post_data(request: HttpRequest) -> Any:
    return request.POST if request.method == "POST" else None


def run_form_action(form: forms.BaseForm, action: Callable[..., Any]) -> Any:
    """Call `action` with a valid form's values, and return its result (True if it has none).

    Return None if the form is invalid or the action refuses. A refusal becomes a form error, so nothing typed is lost.
    """
    if not form.is_valid():
        return None
    try:
        return action(**(form.changes() if isinstance(form, EditForm) else form.cleaned_data)) or True
    except Forbidden:
        raise
    except PooldeckError as refusal:
        form.add_error(None, page_message(refusal))
        return None


def status_for_secret(secret: str) -> HTTPStatus:
    """Return 201 if the page shows a new token or link, so that a reload replays it instead of creating another."""
    return HTTPStatus.CREATED if secret else HTTPStatus.OK


def cleaned(form: forms.BaseForm) -> dict[str, Any]:
    """Return a form's values or raise Refused. Use this when there is no page to show the form's errors on."""
    if not form.is_valid():
        raise Refused(" ".join(f"{name}: {' '.join(map(str, errors))}" for name, errors in form.errors.items()))
    return form.cleaned_data


def read_query(request: HttpRequest, kind: type[Input], query: Any = None) -> dict[str, Any]:
    """Validate the parameters of a page's address with the serializer that the API uses for them."""
    try:
        return kind.read_known(request.GET if query is None else query)
    except ValidationError as error:
        raise Refused(detail_of(error)) from None


def page_of(request: HttpRequest, rows: QuerySet | Sequence[Any], size: int = PAGE_ROWS, name: str = "page") -> Page:
    return Paginator(rows, size).get_page(request.GET.get(name))


def safe_redirect_path(candidate: str | None, otherwise: str) -> str:
    is_own = candidate and candidate.startswith("/") and url_has_allowed_host_and_scheme(candidate, allowed_hosts=None)
    return candidate if candidate and is_own else otherwise


def server_origin(request: HttpRequest) -> str:
    return settings.PUBLIC_ORIGIN or f"{request.scheme}://{request.get_host()}"


def server_address(request: HttpRequest) -> str:
    return server_origin(request) + settings.PATH_PREFIX
