from django.contrib import admin

from pooldeck_server.accounts.admin import ReadOnlyAdmin
from pooldeck_server.artifacts.models import Artifact

admin.site.register(Artifact, ReadOnlyAdmin, list_display=["id", "run", "kind", "name", "step", "logged_at"])
