from django.contrib import admin

from pooldeck_server.accounts.admin import ReadOnlyAdmin
from pooldeck_server.health.models import Health, Measurement

admin.site.register(Health, ReadOnlyAdmin, list_display=["gpu", "trouble", "checked_at"])
admin.site.register(Measurement, ReadOnlyAdmin, list_display=["gpu", "at", "verdict", "squarings_per_second"])
