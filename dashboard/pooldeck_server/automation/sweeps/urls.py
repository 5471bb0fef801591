from django.urls import path

from pooldeck_server.automation.sweeps import api, views
from pooldeck_server.core.api.base import viewset_routes

API = viewset_routes("sweeps", api.SweepViewSet, "sweep")
PAGES = [
    path("flows/sweeps/", views.sweep_list, name="sweeps"),
    path("runs/<run>/sweep/", views.change, name="change-sweep"),
]
