import gzip
import time
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.template.loader import render_to_string
from django.utils.cache import patch_vary_headers

from pooldeck.errors import PooldeckError
from pooldeck_server.core import database, metrics
from pooldeck_server.core.errors import page_message, status_of
from pooldeck_server.core.pages.errors import error_page

# Pages load nothing from other hosts and run no inline script. Meters and log colours need inline styles.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_COMPRESSED_FROM_BYTES = 4096


def _compress(request: HttpRequest, response: HttpResponse) -> None:
    """Compress pages and their data for a browser. Django's own middleware uses a level that is six times slower.

    A request that another site has started is left alone, since the compressed size could tell it a secret.
    """
    if (
        request.method == "GET"
        and request.headers.get("Sec-Fetch-Site") in ("same-origin", "none")
        and "gzip" in request.headers.get("Accept-Encoding", "")
        and response.get("Content-Type", "").startswith(("text/html", "application/json"))
        and not (response.streaming or response.has_header("Content-Encoding") or response.has_header("ETag"))
        and len(response.content) >= _COMPRESSED_FROM_BYTES
    ):
        response.content, response["Content-Encoding"] = gzip.compress(response.content, 1), "gzip"
        patch_vary_headers(response, ["Accept-Encoding"])


class PageMiddleware:
    """Sets the security and cache headers, times and compresses each answer, and renders errors as pages."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self._get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        began = time.monotonic()
        response = self._get_response(request)
        # If a form is sent after its session has expired, signing in redirects to the form's URL with a GET.
        if isinstance(response, HttpResponseNotAllowed) and "text/html" in request.headers.get("Accept", ""):
            allowed = response["Allow"]
            response = error_page(request, 405, "This address only takes a form. Go back, and send the form again.")
            response["Allow"] = allowed
        metrics.REQUEST_SECONDS.labels(f"{response.status_code // 100}xx").observe(time.monotonic() - began)
        # A download may take an hour, and must not keep a database connection meanwhile.
        database.release_connection()
        response.setdefault("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        response.setdefault("Cache-Control", "no-store")
        _compress(request, response)
        return response

    def process_view(self, request: HttpRequest, *_: Any) -> HttpResponse | None:
        """Load the user early, because Django does not pass `process_exception` an outage in other middleware."""
        try:
            bool(request.user)
        except database.OUTAGES as error:
            return self.process_exception(request, error)
        return None

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if isinstance(error, database.OUTAGES):
            database.log_failure("A page failed", error)
            # The usual error page would query the database for the signed-in user.
            return HttpResponse(render_to_string("500.html", {"is_outage": True}), status=503)
        return error_page(request, status_of(error), page_message(error)) if isinstance(error, PooldeckError) else None
