from django.urls import path

from pooldeck_server.automation.schedules import api, views
from pooldeck_server.core.api.base import viewset_routes

API = viewset_routes("schedules", api.ScheduleViewSet, "schedule")
PAGES = [
    path("flows/schedules/", views.schedule_list, name="schedules"),
    path("flows/schedules/<int:schedule>/", views.schedule_page, name="schedule"),
]
