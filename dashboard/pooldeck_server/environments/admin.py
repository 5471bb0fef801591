from django.contrib import admin

from pooldeck_server.environments.models import Environment

admin.site.register(Environment, list_display=["name", "project", "kind", "created_at"])
