from django.contrib import admin

from pooldeck_server.accounts.admin import ReadOnlyAdmin
from pooldeck_server.storage.models import Blob

admin.site.register(Blob, ReadOnlyAdmin, list_display=["sha256", "project", "size_bytes", "created_at"])
