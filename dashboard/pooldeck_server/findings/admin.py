from django.contrib import admin

from pooldeck_server.accounts.admin import ReadOnlyAdmin
from pooldeck_server.findings.models import Finding

admin.site.register(Finding, ReadOnlyAdmin, list_display=["run", "kind", "message"], list_filter=["kind"])
