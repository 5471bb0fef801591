from django.urls import path
from django.views.generic import RedirectView

from pooldeck_server.integrations.wandb import signed_urls, views

urlpatterns = [
    path("graphql", views.graphql),
    path("files/<entity>/<flow>/<key>/file_stream", views.file_stream),
    path("-/uploads/<signed>", views.upload, name=signed_urls.UPLOAD),
    path("-/downloads/<signed>", views.download, name=signed_urls.DOWNLOAD),
    path("artifactsV2/<path:route>", views.file_by_hash),
    # `wandb login` sends its user here for a key.
    path("authorize", RedirectView.as_view(pattern_name="tokens")),
    path("<entity>/<flow>/runs/<key>", views.link),
    path("<entity>/<flow>", views.link),
]
