from django.urls import path

from pooldeck_server.core.api.base import viewset_routes
from pooldeck_server.team.audit import api, views

API = viewset_routes("audit", api.EventViewSet, "audit")
PAGES = [path("settings/audit/", views.event_list, name="audit")]
