from django.urls import path

from pooldeck_server.tracking.search import api, compare_views, views

API = [path("names/", api.names, name="names")]
PAGES = [
    path("runs/", views.run_list, name="runs"),
    path("runs/bulk/", views.bulk_action, name="bulk"),
    path("runs/bulk/<uuid:id>/stop/", views.stop_bulk_action, name="stop-bulk"),
    path("runs/numbers/", views.matching_numbers, name="run-numbers"),
    path("runs/compare/", compare_views.chart_page, name="compare"),
    path("runs/compare/differences/", compare_views.differences, name="compare-differences"),
    path("runs/compare/scatter/", compare_views.scatter_page, name="compare-scatter"),
    path("runs/compare/media/", compare_views.media_page, name="compare-media"),
]
