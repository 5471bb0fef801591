from django.urls import path

from pooldeck_server.tracking.media import api, views

API = [
    path("runs/<id>/media/", api.RunMedia.as_view({"get": "list"}), name="run-media"),
    path("tables/", api.table, name="table"),
]
PAGES = [
    path("media/", views.frames, name="media-frames"),
    path("runs/tables/", views.table_page, name="table"),
    path("runs/<run>/media/", views.media_page, name="run-media"),
]
