from django.urls import path

from pooldeck_server.core.api.base import viewset_routes
from pooldeck_server.tracking.files import api, views

API = [
    path("runs/<id>/artifacts/", api.RunArtifacts.as_view({"get": "list", "post": "link", "put": "upload"})),
    path("runs/<id>/images/", api.RunArtifacts.as_view({"get": "images"}), name="run-images"),
    *viewset_routes("artifacts", api.ArtifactViewSet, "artifact"),
]
PAGES = [
    path("runs/<run>/files/", views.file_list, name="run-files"),
    path("runs/<run>/files/<int:artifact>/", views.file_page, name="run-file"),
    path("files/<int:artifact>/delete/", views.delete_file, name="delete-file"),
]
