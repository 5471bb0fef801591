"""What each kind of caller may see and do."""

import re

import pytest
from django.test import Client

from pooldeck_server.fleet.pools.joining import create_join_token
from pooldeck_server.team.accounts import actions
from tests.support.cluster import api_of, api_with, browser_of
from tests.support.routes import every_route

OPEN_TO_ALL = {"healthz", "favicon.ico", "sign-in/", "sign-in/link/", "api/v1/logins/"}
# A secret in the address or the body is the credential here, and a wrong one is refused.
WITH_A_SECRET = ("shared/", "sign-in/with/", "wandb/-/", "api/v1/logins/token/")
SAMPLE_VALUES = {"sha256": "0" * 64, "uuid": "00000000-0000-4000-8000-000000000000", "app_label": "runs"}


@pytest.fixture
def run(cluster):
    cluster.node = cluster.add_node()
    run = cluster.running(by=cluster.add_user("owner", default="member"), flow="secret-flow")
    run.log(loss={1: 0.5})
    run.print("secret line")
    return run


def every_path():
    for route in every_route():
        named = re.sub(r"\(\?P<(\w+)>[^)]*\)", r"<\1>", route.rstrip("$"))
        yield re.sub(r"<(\w+):?\w*>", lambda found: SAMPLE_VALUES.get(found[1], "1"), named)


def test_no_route_answers_without_a_user_or_token(run):
    paths = set(every_path()) - OPEN_TO_ALL
    assert len(paths) > 60
    for path in paths:
        for response in (Client().get(f"/{path}"), Client().post(f"/{path}")):
            turned_away = response.status_code == 302 and re.match("/sign-in/|/admin/login/", response.url)
            refusals = (403, 404, 405, 415) if path.startswith(WITH_A_SECRET) else (401,)
            assert turned_away or response.status_code in refusals, (path, response.status_code)


def test_no_route_fails_on_a_method_that_it_does_not_expect(cluster, run):
    for path in every_path():
        for request in (cluster.api.options, cluster.api.head, cluster.api.put, cluster.api.patch):
            assert request(f"/{path}").status_code < 500, path


def test_health_needs_no_token(cluster):
    assert Client().get("/healthz").json() == {
        "status": "ok",
        "roles": ["web", "ingest", "worker"],
        "missing_roles": [],
    }


def test_another_projects_run_is_nowhere_to_be_seen(cluster, run):
    cluster.submit(cpus=8, flow="secret-flow")
    outsider = cluster.add_user("outsider", other="admin")
    api, browser = api_of(outsider), browser_of(outsider)
    for tail in ("", "series/?name=loss", "logs/"):
        assert api.get(f"/api/v1/runs/{run.row.uuid}/{tail}").status_code == 404
    assert api.post(f"/api/v1/runs/{run.number}/cancel/").status_code == 404
    assert [api.get(f"/api/v1/{kind}/").json()["count"] for kind in ("runs", "flows", "jobs")] == [0, 0, 0]
    for path in (
        f"/runs/{run.number}/",
        f"/runs/{run.number}/tasks/{run.attempt.task_id}/",
        "/settings/projects/default/",
    ):
        assert browser.get(path).status_code == 404
    for path in (
        "/",
        "/runs/",
        "/flows/",
        "/compute/queue/",
        "/compute/pools/lab/",
        "/compute/pools/lab/nodes/node-1/",
    ):
        response = browser.get(path)
        assert (response.status_code, "secret-flow" in response.text) == (200, False)


@pytest.mark.parametrize(
    ("role", "submit", "cancel", "manage"),
    [("viewer", 403, 403, 403), ("member", 201, 403, 403), ("admin", 201, 200, 204)],
)
def test_what_each_role_may_do(cluster, run, role, submit, cancel, manage):
    api = api_of(cluster.add_user("someone", default=role))
    assert api.get(f"/api/v1/runs/{run.number}/").status_code == 200
    assert api.post("/api/v1/jobs/", {"command": ["true"]}).status_code == submit
    assert api.post(f"/api/v1/runs/{run.number}/cancel/").status_code == cancel
    assert api.put("/api/v1/projects/default/members/owner/", {"role": "viewer"}).status_code == manage


def management_statuses(api, node):
    requests = [
        api.get("/api/v1/users/"),
        api.post("/api/v1/users/", {"username": "new"}),
        api.post("/api/v1/projects/", {"name": "new"}),
        api.post("/api/v1/pools/", {"name": "new"}),
        api.patch("/api/v1/pools/lab/", {"access": "members"}),
        api.post("/api/v1/pools/lab/join-tokens/"),
        api.post("/api/v1/sign-in-links/", {"username": "admin"}),
        api.delete(f"/api/v1/nodes/{node.node.pk}/"),
    ]
    return {response.status_code for response in requests}


def test_only_admins_manage_the_server(cluster, run):
    member = cluster.add_user("lead", default="admin")
    join_token = create_join_token(cluster.admin, cluster.node.node.pool)[1]
    for api in (api_of(member), api_with(cluster.node.credential), api_with(join_token)):
        assert management_statuses(api, cluster.node) == {403}
    assert api_of(member).post("/api/v1/nodes/join/", {"pool": "lab", "name": "n"}).status_code == 403
    browser, pool = browser_of(member), "/compute/pools/lab"
    for path in (
        "/settings/users/",
        "/settings/users/1/",
        "/compute/new-pool/",
        f"{pool}/add-node/",
        f"{pool}/settings/",
    ):
        assert (browser.get(path).status_code, browser.post(path).status_code) == (403, 403)
    for path in ("nodes/node-1/remove", "shapes/1/forget", "join-tokens/1/revoke"):
        assert browser.post(f"{pool}/{path}/").status_code == 403


def test_a_node_reads_no_runs(cluster, run):
    assert api_with(cluster.node.credential).get("/api/v1/runs/").status_code == 403


def test_a_tasks_token_reads_its_project_starts_children_manages_nothing_and_expires(cluster, run):
    actions.create_project(cluster.admin, "other")
    own, elsewhere = cluster.running(), cluster.submit(project="other")
    secret = cluster.node.wanted[-1].env["POOLDECK_TOKEN"]
    api = api_with(secret)

    assert api.get(f"/api/v1/runs/{run.number}/").status_code == 200
    assert api.get(f"/api/v1/runs/{elsewhere.number}/").status_code == 404
    child = api.post("/api/v1/jobs/", {"command": ["true"]}).json()
    assert (child["parent"], child["owner"]) == (str(own.row.uuid), "admin")
    assert api.post(f"/api/v1/runs/{child['id']}/cancel/").status_code == 200
    assert api.post(f"/api/v1/runs/{run.number}/cancel/").status_code == 403
    assert management_statuses(api, cluster.node) == {403}
    assert {api.post("/api/v1/tokens/", {"name": "x"}).status_code, api.post("/api/v1/sign-in-links/").status_code} == {
        403
    }
    assert api_with(secret[:-1] + "x").get("/api/v1/me/").status_code == 401

    own.exit()
    assert api.get("/api/v1/me/").status_code == 401


def test_a_session_cannot_be_used_from_another_site(cluster, run):
    browser = Client(enforce_csrf_checks=True)
    browser.force_login(cluster.admin.user)
    for path in (f"/runs/{run.number}/cancel/", f"/api/v1/runs/{run.number}/cancel/"):
        assert browser.post(path, {}, "application/json").status_code == 403
