from django.contrib import admin
from django.urls import include, path

from pooldeck_server.api import prometheus
from pooldeck_server.web.views import sessions

admin.site.site_header = admin.site.site_title = "Pooldeck admin"

urlpatterns = [
    path("api/v1/", include("pooldeck_server.api.urls")),
    path("metaflow/", include("pooldeck_server.metaflow_service.urls")),
    path("metrics", prometheus.exposition),
    path("admin/login/", sessions.admin_sign_in),
    path("admin/", admin.site.urls),
    path("", include("pooldeck_server.web.urls")),
]

handler400 = "pooldeck_server.web.views.errors.bad_request"
handler404 = "pooldeck_server.web.views.errors.not_found"
