from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.views import LoginView, LogoutView
from django.templatetags.static import static
from django.urls import path
from django.views.generic import RedirectView

from pooldeck_server.web.views import compute, overview, pool_admin, runs, sessions, settings

urlpatterns = [
    path("", overview.overview, name="overview"),
    path("healthz", sessions.health),
    path("favicon.ico", login_not_required(RedirectView.as_view(url=static("icon.svg")))),
    path("sign-in/", LoginView.as_view(template_name="sign_in.html", redirect_authenticated_user=True), name="sign-in"),
    path("sign-in/link/", sessions.sign_in_by_link, name="sign-in-link"),
    path("sign-out/", LogoutView.as_view(), name="sign-out"),
    path("runs/", runs.run_list, name="runs"),
    path("runs/<run>/", runs.run_page, name="run"),
    path("runs/<run>/cancel/", runs.cancel, name="cancel"),
    path("runs/<run>/tasks/<int:task>/", runs.task_page, name="task"),
    path("flows/", runs.flow_list, name="flows"),
    path("compute/", RedirectView.as_view(pattern_name="pools"), name="compute"),
    path("compute/queue/", compute.queue, name="queue"),
    path("compute/nodes/", compute.node_list, name="nodes"),
    path("compute/new-pool/", pool_admin.new_pool, name="new-pool"),
    path("compute/pools/", compute.pool_list, name="pools"),
    path("compute/pools/<pool>/", compute.pool_page, name="pool"),
    path("compute/pools/<pool>/benchmark/", compute.benchmark, name="benchmark"),
    path("compute/pools/<pool>/settings/", pool_admin.pool_settings, name="pool-settings"),
    path("compute/pools/<pool>/add-node/", pool_admin.add_node, name="add-node"),
    path(
        "compute/pools/<pool>/join-tokens/<int:token>/revoke/", pool_admin.revoke_join_token, name="revoke-join-token"
    ),
    path("compute/pools/<pool>/shapes/<int:shape>/forget/", pool_admin.forget_shape, name="forget-shape"),
    path("compute/pools/<pool>/nodes/<node>/", compute.node_page, name="node"),
    path("compute/pools/<pool>/nodes/<node>/remove/", pool_admin.remove_node, name="remove-node"),
    path("settings/", settings.account, name="account"),
    path("settings/tokens/", settings.tokens, name="tokens"),
    path("settings/tokens/<int:token>/revoke/", settings.revoke_token, name="revoke-token"),
    path("settings/projects/", settings.project_list, name="projects"),
    path("settings/projects/<project>/", settings.project_page, name="project"),
    path("settings/projects/<project>/remove-member/", settings.remove_member, name="remove-member"),
    path("settings/projects/<project>/default-pool/", settings.default_pool, name="default-pool"),
    path("settings/users/", settings.user_list, name="users"),
    path("settings/users/<int:user>/", settings.user_page, name="user"),
]
