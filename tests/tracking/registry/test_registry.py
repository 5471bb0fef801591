import json
import uuid

import pytest

from pooldeck_server.tracking.registry.models import Version
from tests.support import recipients
from tests.support.cluster import api_of, api_with, browser_of, downloaded


def register(cluster, run, content=b"w", name="net", **fields):
    run.upload("out/w.pt", content)
    answer = cluster.api.post("/api/v1/registry/versions/", {"run": run.number, "path": "out", "name": name, **fields})
    assert answer.status_code == 201, answer.content
    return answer.json()


def use(api, reference, **fields):
    return api.post("/api/v1/registry/uses/", {"reference": reference, **fields})


def test_versions_count_up_and_an_alias_has_one_version_and_a_history(cluster, browser):
    run = cluster.script()
    for step, content in enumerate((b"1", b"2")):
        run.log(loss={step: 2.0 - step}), register(cluster, run, content, aliases=["champion"])
    run.log(loss={2: 0.5}), run.exit(), cluster.tick(1), cluster.work()
    assert [use(cluster.api, one).json()["number"] for one in ("net@champion", "default/net:1", "net")] == [2, 1, 2]
    versions = cluster.get("registry/entries/1/versions/")["results"]
    assert [(one["aliases"], one["metrics"]) for one in versions] == [(["champion"], {"loss": 0.5}), ([], {"loss": 2})]
    assert [
        (one["from_number"], one["to_number"]) for one in cluster.get("registry/entries/1/history/")["results"]
    ] == [(1, 2), (None, 1)]
    assert "Comparison" in browser.get("/models/1/?compare=1&compare=2").text
    assert [cluster.api.delete(f"/api/v1/registry/versions/{key}/").status_code for key in (2, 1)] == [409, 204]
    assert register(cluster, run)["number"] == 3


def test_a_version_outlives_its_run_and_its_files_go_with_it(cluster, browser, stored_files):
    run = cluster.script()
    (file,) = register(cluster, run)["files"]
    run.exit(), cluster.api.delete("/api/v1/runs/1/"), cluster.tick(1), cluster.work()
    assert downloaded(cluster.api.get(f"/api/v1/registry/versions/1/content/?sha256={file['checksum']}")) == b"w"
    assert "(deleted)" in browser.get("/models/1/1/").text
    cluster.api.delete("/api/v1/registry/entries/1/"), cluster.tick(1), cluster.work()
    assert stored_files() == []


def test_another_project_reads_only_what_is_shared_and_not_the_run(cluster):
    run, outsider = cluster.script(flow="secret-flow"), cluster.add_user("eve", other="admin")
    run.describe(params={"secret-param": 1}), register(cluster, run), register(cluster, run, b"2")
    assert use(api := api_of(outsider), "default/net").status_code == 404
    cluster.api.patch("/api/v1/registry/entries/1/", {"readers": ["other"]})
    assert use(api, "default/net").json()["run"] is None
    assert api.put("/api/v1/registry/entries/1/aliases/x/", {"version": 1}).status_code == 403
    assert not any(
        "secret-" in browser_of(outsider).get(path).text for path in ("/models/1/?compare=1&compare=2", "/models/1/1/")
    )


def test_a_run_keeps_its_first_answer(cluster):
    cluster.add_node()
    maker, job = cluster.script(), cluster.running()
    task = api_with(job.assignment.env["POOLDECK_TOKEN"])
    (
        register(cluster, maker, aliases=["a"]),
        use(task, "net@a", run=job.number),
        register(cluster, maker, b"2", aliases=["a"]),
    )
    assert [use(task, "net@a", **given).json()["number"] for given in ({"run": job.number}, {})] == [1, 2]


def test_a_logged_version_is_made_once_and_only_when_whole(cluster):
    run = cluster.script()
    manifest = {"id": str(uuid.uuid4()), "kind": "model", "name": "net", "files": [{"path": "w", "attachment": "a"}]}

    def send(**changes):
        return run.upload("manifest", json.dumps(manifest | changes).encode(), kind="version")

    assert send().json()["code"] == "incomplete_version"
    run.upload("a", b"w", kind="media")
    assert send(files=[{"path": "../w", "attachment": "a"}]).status_code == 400
    assert send().status_code == send().status_code == 200
    assert Version.objects.count() == 1 and run.row.artifact_count == 0


@pytest.mark.parametrize("alias", ["latest", "3", "v3", "a b"])
def test_an_alias_cannot_look_like_a_version(cluster, alias):
    register(cluster, cluster.script())
    assert cluster.api.put(f"/api/v1/registry/entries/1/aliases/{alias}/", {"version": 1}).status_code == 400


def test_moving_an_alias_calls_a_webhook(cluster):
    with recipients.webhook() as hook:
        cluster.api.post("/api/v1/alert-recipients/", {"address": hook.url, "kinds": ["alias_moved"]})
        register(cluster, cluster.script(), aliases=["champion"]), cluster.tick(5), cluster.work()
        assert hook.events[0].items() >= {"name": "net", "alias": "champion", "version": 1, "previous": None}.items()
