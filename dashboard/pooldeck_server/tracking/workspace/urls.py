from django.urls import path

from pooldeck_server.tracking.workspace import api, views

API = [
    path("lines/", api.panel_lines, name="lines"),
    path("runs/<id>/charts/", api.run_charts),
]
PAGES = [
    path("runs/panel/", views.download, name="download-panel"),
    path("runs/views/", views.save_view, name="save-view"),
    path("runs/views/<int:view>/", views.open_view, name="view"),
    path("runs/views/<int:view>/delete/", views.delete_view, name="delete-view"),
]
