"""Django's settings, from POOLDECK_* variables. docs/reference/settings.md lists them."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from pooldeck import __version__
from pooldeck.client import config
from pooldeck.protocol import limits
from pooldeck_server.core import configuration, sign_on_file

STATE_DIR = config.home() / "server"
STATE_DIR.mkdir(mode=0o700, parents=True, exist_ok=True)
BLOB_DIR = STATE_DIR / "blobs"
SQLITE_FILE = STATE_DIR / "pooldeck.sqlite3"
BACKUP_DIR = Path(configuration.text("POOLDECK_BACKUP_DIR") or STATE_DIR / "backups").expanduser()
LOST_AFTER_SECONDS = configuration.number("POOLDECK_LOST_AFTER_SECONDS", 30, lowest=3)
FULL_RATE_READINGS_DAYS = configuration.number("POOLDECK_FULL_RATE_READINGS_DAYS", 7, lowest=0)
# With 0, runs or files are kept for ever.
KEEP_RUNS_DAYS = configuration.number("POOLDECK_KEEP_RUNS_DAYS", 0, lowest=0)
KEEP_ARTIFACTS_DAYS = configuration.number("POOLDECK_KEEP_ARTIFACTS_DAYS", 0, lowest=0)
STORAGE = configuration.bucket("POOLDECK_STORAGE")
DIRECT_UPLOADS = bool(configuration.number("POOLDECK_DIRECT_UPLOADS", 1, lowest=0))
REDIS_URL = configuration.redis_url("POOLDECK_REDIS_URL")
ROLES = configuration.roles("POOLDECK_ROLES")
REPORT_LINKS = bool(configuration.number("POOLDECK_REPORT_LINKS", 1, lowest=0))
CURRENCY = configuration.currency("POOLDECK_CURRENCY")
SMTP = configuration.smtp("POOLDECK_SMTP_URL")
MAIL_FROM = configuration.mail_sender("POOLDECK_MAIL_FROM", is_needed=bool(SMTP))

PUBLIC_URL = configuration.public_url("POOLDECK_PUBLIC_URL")
_public = urlsplit(PUBLIC_URL)
PUBLIC_ORIGIN = PUBLIC_URL.removesuffix(_public.path)
PATH_PREFIX = _public.path
HAS_TLS = _public.scheme == "https"
# `listening.claim` sets these two for a server that speaks TLS itself. A certificate from an authority is not pinned.
SERVES_TLS = bool(configuration.text("POOLDECK_SERVES_TLS"))
PINNED_CERTIFICATE = configuration.text("POOLDECK_PINNED_CERTIFICATE")
SIGN_ON = sign_on_file.read("POOLDECK_SIGN_ON")
NOTEBOOK_DOMAIN = configuration.domain("POOLDECK_NOTEBOOK_DOMAIN")

_PACKAGE = Path(__file__).resolve().parents[1]
# Templates and static files are inside the package in a wheel, and at the top level in a checkout.
ASSET_DIR = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parents[1]

SECRET_KEY = configuration.secret_key("POOLDECK_SECRET_KEY", STATE_DIR / "secret-key")
IS_SECRET_KEY_GIVEN = bool(configuration.text("POOLDECK_SECRET_KEY"))
DEBUG = configuration.text("POOLDECK_DEBUG") == "1"
# Nodes reach the server by any of its names, and nothing is served without a credential.
ALLOWED_HOSTS = ["*"]
FORCE_SCRIPT_NAME = PATH_PREFIX or None
CSRF_TRUSTED_ORIGINS = [PUBLIC_ORIGIN] if PUBLIC_URL else []
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = f"{PATH_PREFIX}/"
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = HAS_TLS or SERVES_TLS
SECURE_SSL_REDIRECT = HAS_TLS
# Over plain HTTP, browsers ignore this header and log a warning.
SECURE_CROSS_ORIGIN_OPENER_POLICY = "same-origin" if HAS_TLS else None
SECURE_SSL_HOST = _public.netloc
# API clients do not follow redirects with their token, and may connect from inside the cluster.
SECURE_REDIRECT_EXEMPT = [
    f"^{re.escape(f'{PATH_PREFIX}/'[1:])}(api/|metaflow/|mlflow/[^/]+/api/|wandb/(graphql|files/|-/|artifactsV2/)|healthz|metrics)"
]
SECURE_HSTS_SECONDS = 180 * 86400 * (HAS_TLS and not PINNED_CERTIFICATE)
# These checks ask for HSTS on subdomains and for preloading, which would affect other sites of the owner's domain.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]
# Cookies ignore ports, so Django's default names would collide with any other project on localhost.
SESSION_COOKIE_NAME = "pooldeck_session"
CSRF_COOKIE_NAME = "pooldeck_csrf"
CSRF_FAILURE_VIEW = "pooldeck_server.core.pages.errors.csrf_failure"
DATA_UPLOAD_MAX_MEMORY_SIZE = 2 * limits.MIB
# A bulk action names up to a page of runs, and a comparison up to a hundred.
DATA_UPLOAD_MAX_NUMBER_FIELDS = 2000

INSTALLED_APPS = [
    # This comes first, so that its runserver command replaces the one from staticfiles.
    "pooldeck_server.site",
    "pooldeck_server.core.replicas",
    "pooldeck_server.core.background",
    "pooldeck_server.core.faults",
    "pooldeck_server.team.accounts",
    "pooldeck_server.team.audit",
    "pooldeck_server.team.sign_on",
    "pooldeck_server.team.secrets",
    "pooldeck_server.team.alerts",
    "pooldeck_server.fleet.pools",
    "pooldeck_server.fleet.environments",
    "pooldeck_server.tracking.storage",
    "pooldeck_server.tracking.runs",
    "pooldeck_server.tracking.findings",
    "pooldeck_server.tracking.series",
    "pooldeck_server.tracking.logs",
    "pooldeck_server.tracking.kept_batches",
    "pooldeck_server.tracking.files",
    "pooldeck_server.tracking.media",
    "pooldeck_server.tracking.workspace",
    "pooldeck_server.tracking.reports",
    "pooldeck_server.tracking.registry",
    "pooldeck_server.compute.health",
    "pooldeck_server.compute.entry",
    "pooldeck_server.automation.sweeps",
    "pooldeck_server.automation.schedules",
    "pooldeck_server.integrations.metaflow",
    "pooldeck_server.integrations.trackers",
    "pooldeck_server.integrations.mlflow",
    "pooldeck_server.integrations.wandb",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_filters",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "lucide",
    "rest_framework",
]
# The kinds of pool, besides plain agents.
POOL_BACKENDS = [
    "pooldeck_server.compute.autoscaling.descriptor.DESCRIPTOR",
    "pooldeck_server.compute.engines.kubernetes.descriptor.DESCRIPTOR",
    "pooldeck_server.compute.engines.aws_batch.descriptor.DESCRIPTOR",
    "pooldeck_server.compute.engines.slurm.descriptor.DESCRIPTOR",
    "pooldeck_server.compute.engines.yarn.descriptor.DESCRIPTOR",
]
# The modules that define background jobs.
BACKGROUND_HANDLERS = [
    "pooldeck_server.core.background.worker",
    "pooldeck_server.core.sqlite.shrinking",
    "pooldeck_server.team.alerts.sending",
    "pooldeck_server.tracking.storage.actions",
    "pooldeck_server.tracking.storage.checking",
    "pooldeck_server.tracking.retention.expiry",
    "pooldeck_server.tracking.series.packs.compaction",
    "pooldeck_server.tracking.retention.leftovers",
    "pooldeck_server.tracking.media.table_cache",
    "pooldeck_server.tracking.runs.bulk",
    "pooldeck_server.tracking.runs.holds",
    "pooldeck_server.tracking.series.sealing",
    "pooldeck_server.tracking.series.thinning",
    "pooldeck_server.tracking.registry.actions",
    "pooldeck_server.compute.entry.stacks",
    "pooldeck_server.automation.sweeps.controller",
    "pooldeck_server.automation.schedules.ticking",
    "pooldeck_server.integrations.trackers.endings",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "pooldeck_server.core.pages.middleware.PageMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
ROOT_URLCONF = "pooldeck_server.site.urls"
ASGI_APPLICATION = "pooldeck_server.site.asgi.application"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSET_DIR / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
            "builtins": [
                "django.templatetags.static",
                "pooldeck_server.core.pages.tags",
                "pooldeck_server.team.accounts.tags",
                "pooldeck_server.team.secrets.tags",
                "pooldeck_server.fleet.pools.tags",
                "pooldeck_server.tracking.runs.tags",
                "pooldeck_server.tracking.search.tags",
                "pooldeck_server.tracking.media.tags",
                "pooldeck_server.tracking.workspace.tags",
                "pooldeck_server.tracking.reports.tags",
            ],
        },
    }
]
STATIC_URL = f"{PATH_PREFIX}/static/"
STORAGES = {
    "default": {"BACKEND": "django.core.files.storage.FileSystemStorage"},
    "staticfiles": {"BACKEND": "pooldeck_server.core.pages.static_files.VersionedStorage"},
}
STATICFILES_DIRS = [ASSET_DIR / "static"]

DATABASES = {"default": configuration.postgres("POOLDECK_DATABASE_URL") or configuration.sqlite(SQLITE_FILE)}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
USE_I18N = False

AUTH_USER_MODEL = "accounts.User"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
    {"NAME": "pooldeck_server.team.accounts.actions.PasswordWatcher"},
]
LOGIN_URL = LOGOUT_REDIRECT_URL = "sign-in"
LOGIN_REDIRECT_URL = "overview"

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "pooldeck_server.site.authentication.BearerAuthentication",
        "pooldeck_server.site.authentication.PageAuthentication",
    ],
    "DEFAULT_PERMISSION_CLASSES": ["pooldeck_server.team.accounts.permissions.IsCaller"],
    "DEFAULT_RENDERER_CLASSES": ["pooldeck_server.core.api.rendering.OrjsonRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "pooldeck_server.core.api.rendering.LenientNegotiation",
    "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.JSONParser"],
    "DEFAULT_FILTER_BACKENDS": ["django_filters.rest_framework.DjangoFilterBackend"],
    # The OpenAPI schema describes the API, and DRF's OPTIONS handler would do its own object lookups.
    "DEFAULT_METADATA_CLASS": None,
    "DEFAULT_PAGINATION_CLASS": "pooldeck_server.core.api.paging.Pagination",
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "EXCEPTION_HANDLER": "pooldeck_server.core.api.exceptions.handle",
    "TEST_REQUEST_DEFAULT_FORMAT": "json",
    "URL_FORMAT_OVERRIDE": None,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Pooldeck API",
    "DESCRIPTION": 'Send `Authorization: Bearer TOKEN`. Errors are `{"detail": one line, "code": a word}`.',
    "VERSION": __version__,
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_PERMISSIONS": ["pooldeck_server.team.accounts.permissions.IsCaller"],
    "COMPONENT_SPLIT_REQUEST": True,
    "ENUM_NAME_OVERRIDES": {
        "RunState": "pooldeck_server.tracking.runs.models.State",
        "AttemptState": "pooldeck_server.tracking.runs.models.AttemptState",
        "BulkState": "pooldeck_server.tracking.runs.bulk_progress.Stage",
        "AuditKind": "pooldeck_server.team.audit.models.Event.Kind",
        "RunKind": "pooldeck_server.tracking.runs.models.Run.Kind",
        "MediaKind": "pooldeck_server.tracking.media.serializers.KINDS",
        "EntryKind": "pooldeck_server.tracking.registry.models.Entry.Kind",
        "UploadedKind": "pooldeck_server.tracking.files.serializers.UPLOADED_KINDS",
        "ArtifactKind": "pooldeck_server.tracking.files.models.Artifact.Kind",
    },
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": f"{STATIC_URL}icon.svg",
    "SWAGGER_UI_SETTINGS": {"deepLinking": True, "validatorUrl": None},
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s", "datefmt": "%H:%M:%S"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "INFO"},
        # Refused requests (4xx) are not logged.
        "django.request": {"level": "ERROR"},
        # We log a database outage once. The connection pool would log every retry.
        "psycopg": {"level": "ERROR"},
        "django.security": {"level": "CRITICAL"},
    },
}
