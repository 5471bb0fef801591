from django.contrib import admin

from pooldeck_server.accounts.admin import ReadOnlyAdmin
from pooldeck_server.steps.models import FlowRun

admin.site.register(FlowRun, ReadOnlyAdmin, list_display=["run", "flow", "name", "user_name"])
