from django.urls import path

from pooldeck_server.integrations.mlflow import artifacts, views

_FILES = "<project>/api/2.0/mlflow-artifacts/artifacts"

urlpatterns = [
    *(path(f"<project>/api/2.0/mlflow/{route}", views.view_of(handlers)) for route, handlers in views.ROUTES.items()),
    path(_FILES, views.view_of({"GET": artifacts.list_folder})),
    path(f"{_FILES}/<path:address>", views.file),
    path("<project>/api/<path:route>", views.unsupported),
    path("<project>/", views.link),
]
