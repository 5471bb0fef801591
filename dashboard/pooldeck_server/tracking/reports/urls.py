from django.urls import path

from pooldeck_server.tracking.reports import views

PAGES = [
    path("runs/reports/", views.report_list, name="reports"),
    path("runs/reports/panels/", views.add_panel, name="add-to-report"),
    path("runs/reports/links/", views.allow_links, name="allow-report-links"),
    path("runs/reports/<int:report>/", views.report_page, name="report"),
    path("runs/reports/<int:report>/edit/", views.edit, name="edit-report"),
    path("runs/reports/<int:report>/freeze/", views.freeze, name="freeze-report"),
    path("runs/reports/<int:report>/delete/", views.delete, name="delete-report"),
    path("runs/reports/<int:report>/links/", views.links, name="report-links"),
    path("runs/reports/<int:report>/export/", views.export, name="export-report"),
    path("runs/reports/<int:report>/file/", views.file, name="report-file"),
    path("shared/<token>/", views.shared, name="shared-report"),
    path("shared/<token>/file/", views.shared_file, name="shared-file"),
]
