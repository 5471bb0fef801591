from django.urls import path

from pooldeck_server.core.api.base import viewset_routes
from pooldeck_server.fleet.environments import api, views

API = [
    *viewset_routes("environments", api.EnvironmentViewSet, "environment"),
    *viewset_routes("locks", api.LockViewSet, "lock"),
    *viewset_routes("builds", api.BuildViewSet, "build"),
]
PAGES = [
    path("environments/", views.environment_list, name="environments"),
    path("environments/<int:environment>/delete/", views.delete, name="delete-environment"),
    path("environments/locks/<int:lock>/", views.lock_page, name="lock"),
    path("environments/locks/<int:lock>/packages/", views.package_page, name="lock-packages"),
    path("environments/locks/<int:lock>/changes/", views.change_page, name="lock-changes"),
    path("environments/locks/<int:lock>/builds/", views.build_list, name="lock-builds"),
    path("environments/builds/<int:build>/", views.build_page, name="build"),
]
