from django.urls import path

from pooldeck_server.compute.entry import api, views

API = [
    path("runs/<id>/entries/", api.EntryViewSet.as_view({"get": "list", "post": "create"})),
    path("runs/<id>/stacks/", api.StackDumpViewSet.as_view({"get": "list", "post": "create"})),
    path("runs/<id>/stacks/<int:number>/", api.StackDumpViewSet.as_view({"get": "retrieve"})),
    path("entries/<uuid:id>/stacks/", api.report_stacks),
    path("notebooks/", api.new_notebook),
    path("runs/<id>/notebook/", api.notebook_access),
    path("runs/<id>/notebook/idle/", api.notebook_idleness),
]
PAGES = [
    path("runs/<run>/stacks/", views.stack_page, name="run-stacks"),
    path("runs/<run>/stacks/<int:dump>/", views.dump_page, name="run-stacks"),
    path("runs/<run>/notebook/", views.open_notebook, name="open-notebook"),
    path("compute/pools/<pool>/notebook/", views.new_notebook, name="new-notebook"),
]
