"""Collects the routes of all features. Each feature's urls.py has an `API` list, a `PAGES` list, or both."""

from importlib import import_module

from django.contrib import admin
from django.contrib.auth.decorators import login_not_required
from django.templatetags.static import static
from django.urls import URLPattern, include, path
from django.views.generic import RedirectView

from pooldeck_server.site import api, monitoring, overview
from pooldeck_server.team.accounts import sign_in
from pooldeck_server.team.accounts.idempotency import idempotent

FEATURES = {
    "team": ["accounts", "sign_on", "audit", "secrets", "alerts"],
    "fleet": ["pools", "environments"],
    # The first ones have addresses such as runs/compare/, in which the others would see a run's id.
    "tracking": [
        *("search", "workspace", "reports", "media"),
        *("storage", "runs", "series", "logs", "ingest", "kept_batches", "files", "registry", "retention"),
    ],
    "compute": ["jobs", "scheduling", "agents", "engines", "entry", "health", "usage"],
    "automation": ["sweeps", "schedules"],
    "integrations": ["metaflow"],
    "site": ["pools", "runs"],
}


def _routes(kind: str) -> list[URLPattern]:
    modules = (import_module(f"pooldeck_server.{area}.{name}.urls") for area in FEATURES for name in FEATURES[area])
    return [route for module in modules for route in getattr(module, kind, [])]


urlpatterns = [
    path("api/v1/", include((_routes("API") + api.ROUTES, "api"))),
    path("metaflow/", include("pooldeck_server.integrations.metaflow.service.urls")),
    path("mlflow/", include("pooldeck_server.integrations.mlflow.urls")),
    path("wandb/", include("pooldeck_server.integrations.wandb.urls")),
    path("metrics", monitoring.exposition),
    path("healthz", monitoring.health),
    path("admin/login/", sign_in.admin_sign_in),
    path("admin/", admin.site.urls),
    path("favicon.ico", login_not_required(RedirectView.as_view(url=static("icon.svg")))),
    path("", overview.overview, name="overview"),
    *(URLPattern(page.pattern, idempotent(page.callback), name=page.name) for page in _routes("PAGES")),
]

handler400 = "pooldeck_server.core.pages.errors.bad_request"
handler404 = "pooldeck_server.core.pages.errors.not_found"
