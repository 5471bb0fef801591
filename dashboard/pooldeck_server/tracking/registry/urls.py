from django.urls import path

from pooldeck_server.core.api.base import viewset_routes
from pooldeck_server.tracking.registry import api, views

API = [
    path("registry/uses/", api.uses),
    *viewset_routes("registry/entries", api.EntryViewSet, "registry-entry"),
    *viewset_routes("registry/versions", api.VersionViewSet, "version"),
]
PAGES = [
    path("models/", views.entry_list, name="models"),
    path("models/<int:entry>/", views.entry_page, name="entry"),
    path("models/<int:entry>/aliases/", views.move_alias, name="move-alias"),
    path("models/<int:entry>/readers/", views.share, name="share-entry"),
    path("models/<int:entry>/<int:number>/", views.version_page, name="version"),
    path("models/<int:entry>/<int:number>/delete/", views.delete_version, name="delete-version"),
    path("runs/<run>/register/", views.register, name="register-model"),
]
