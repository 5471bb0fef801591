"""A real server with little memory to spare refuses what is past each feature's limits, and names the limit."""

import json
import time
from types import SimpleNamespace

import pytest

from pooldeck.protocol.limits import GIB, MIB
from tests.support.fake_flow import FakeFlow
from tests.support.limits import claimed_status, rows_without_a_case
from tests.support.trackers import Mlflow, Wandb

SWEEP = {"program": "t.py", "method": "random", "metric": {"name": "a"}, "parameters": {"x": {"values": [1]}}}


@pytest.fixture(scope="module")
def on(capped):
    def generic(method, path, body, kind="application/octet-stream"):
        return capped.api.request(method, capped.url + path, content=body, headers={"Content-Type": kind})

    def form(path, **fields):
        fields["csrfmiddlewaretoken"] = browser.cookies["pooldeck_csrf"]
        return browser.post(path, data=fields, follow_redirects=False)

    capped.run_script(
        "run = pooldeck.init(); run.log_table('t', [{'a': 1}]); run.log_file(__import__('os').__file__, 'f')"
    )
    browser, api = capped.browser(), SimpleNamespace(generic=generic)
    browser.get("/runs/")
    form("/runs/reports/", title="Report", project="default")
    flow, mlflow = FakeFlow(None, api=api), Mlflow(api)
    clients = {"flow": flow, "task": flow.task("start"), "mlflow": mlflow, "run": mlflow.start(), "wandb": Wandb(api)}
    yield SimpleNamespace(site=capped, api=capped.api, browser=browser, form=form, **clients)
    browser.close()


def last(answers):
    """Return the answer to the request that is one too many."""
    *accepted, refused = answers
    assert all(one.status_code < 400 for one in accepted), accepted[-1].text[-1000:]
    return refused


def panel(on, given):
    return on.browser.get("/runs/panel/", params={"panel": json.dumps(given)})


def lines(on, metric, runs="1"):
    return on.api.get("lines/", params={"runs": runs, "metric": metric})


def sweep(on, parameters=SWEEP["parameters"], **fields):
    return on.api.post("sweeps/", json={"config": SWEEP | {"parameters": parameters}, "job": {"pool": "lab"}, **fields})


def register(on, name="net", aliases=()):
    return on.api.post("registry/versions/", json={"run": 2, "path": "f", "name": name, "aliases": aliases})


def report(on, text):
    return on.form("/runs/reports/1/edit/", title="Report", text=text)


def pairs(count, value=""):
    return [{"key": f"k{number}", "value": value} for number in range(count)]


def card(on, name, page=b"<p>"):
    return on.flow.upload(f"mf.cards/Flow/runs/{on.flow.id}/{on.task}/cards/{name}.html", page)


def artifacts(on, numbers):
    described = {
        "type": "t",
        "sha": "0" * 40,
        "ds_type": "pooldeck",
        "location": "",
        "content_type": "",
        "attempt_id": 0,
    }
    return on.flow.request(
        "POST", f"{on.flow.path}/{on.task}/artifact", [described | {"name": f"a{n}"} for n in numbers]
    )


def search(on, **fields):
    return on.mlflow.send("runs/search", experiment_ids=["0"], **fields)


def too_many_steps(on):
    fill = f"""
        import django
        django.setup()
        from pooldeck_server.integrations.metaflow.models import Step
        Step.objects.bulk_create(Step(run_id={on.flow.id}, name=f"s{{n}}") for n in range(9998))
    """
    on.site.run_script(fill, DJANGO_SETTINGS_MODULE="pooldeck_server.core.settings")
    return last(on.flow.request("POST", f"{on.flow.path}/steps/{name}/step", {}) for name in "ab")


def long_history(on):
    for start in range(0, 100_001, 20_000):
        on.wandb.stream(start, history=[{"_step": step, "a": 1} for step in range(start, start + 20_000)])
    return on.wandb.send("HistoryPage", run="one", name="one", minStep=0, maxStep=10**6, pageSize=10**6)


DATASETS = [{"dataset": {"name": f"d{n}", "digest": "d", "source_type": "s", "source": "s"}} for n in range(1001)]
# Each key is the start of a row in the docs. Each case has the words that its refusal must contain.
CASES = {
    "A card's page": [("64", lambda on: card(on, "blank-large", b" " * (64 * MIB + 1)))],
    "Steps of a run": [("10,000", too_many_steps)],
    "Attempts of a task": [
        (
            "99",
            lambda on: on.flow.request(
                "POST", f"{on.flow.path}/{on.task}/metadata", [{"field_name": "attempt", "value": "100"}]
            ),
        )
    ],
    "Artifacts of a task": [
        ("100,000", lambda on: last(artifacts(on, range(n, n + 10_000)) for n in range(0, 100_001, 10_000)))
    ],
    "Cards of a task": [("200", lambda on: last(card(on, f"blank-{n}") for n in range(201)))],
    "Name of a flow or a step": [("150", lambda on: on.flow.request("POST", f"flows/{'F' * 151}/run", {}))],
    "A path in the datastore": [
        ("1,000", lambda on: on.flow.write(f"Flow/{on.flow.id}/start/1/{'x' * 1000}", b"")),
        (
            "1,000",
            lambda on: on.flow.request(
                "GET", f"{on.flow.path}/steps/start/filtered_tasks?metadata_field_name=a&pattern={'x' * 1001}"
            ),
        ),
    ],
    "Panels in a workspace": [
        ("60", lambda on: panel(on, [{"metrics": ["a"]}] * 61)),
        ("60", lambda on: report(on, '```panel\n{"metrics": ["a"]}\n```\n' * 61)),
    ],
    "A panel": [
        ("8", lambda on: panel(on, {"metrics": ["a"] * 9})),
        ("12", lambda on: panel(on, {"type": "parallel", "keys": ["a"] * 13})),
        ("500", lambda on: lines(on, "a", "-1:" + ".".join(map(str, range(1, 503))))),
    ],
    "A formula": [
        ("500", lambda on: lines(on, "a + " * 125 + "a")),
        ("10", lambda on: lines(on, " + ".join("abcdefghijk"))),
    ],
    "Tables that are joined": [
        ("10", lambda on: on.api.get("tables/", params={"name": "t", "runs": ",".join("2" * 11)}))
    ],
    "Saved views": [
        ("30,000", lambda on: on.form("/runs/views/", name="long", query="q=" + "x" * 30_000)),
        ("200", lambda on: last(on.form("/runs/views/", name=f"v{n}", query="q=nothing") for n in range(201))),
    ],
    "A report": [
        ("200,000", lambda on: report(on, "[" * 200_001)),
        ("365", lambda on: on.form("/runs/reports/1/links/", days=366)),
        ("100", lambda on: last(on.form("/runs/reports/1/links/", days=1) for _ in range(101))),
    ],
    "A sweep's file": [
        ("200", lambda on: sweep(on, {f"p{n}": {"values": [1]} for n in range(201)})),
        ("10,000", lambda on: sweep(on, {"x": {"values": list(range(10_001))}})),
    ],
    "A sweep": [
        ("100000", lambda on: sweep(on, max_trials=100_001)),
        ("1000", lambda on: sweep(on, max_parallel=1001)),
    ],
    "Name of a model": [("200", lambda on: register(on, "x" * 201)), ("200", lambda on: register(on, "a/b"))],
    "Aliases of one name": [
        ("100", lambda on: register(on, aliases=["x" * 101])),
        ("100", lambda on: register(on, aliases=[f"a{n}" for n in range(101)])),
    ],
    "A W&B run's id": [("128", lambda on: on.wandb.send("UpsertBucket", name="x" * 129))],
    "The history that W&B's": [("100,000", long_history)],
    "An MLflow parameter": [
        ("8,000", lambda on: on.mlflow.send("runs/log-batch", run_id=on.run, params=pairs(1, "x" * 8001)))
    ],
    "An MLflow run's tags": [
        ("1,000", lambda on: on.mlflow.send("runs/log-batch", run_id=on.run, tags=pairs(1001))),
        ("1,000", lambda on: on.mlflow.send("runs/log-inputs", run_id=on.run, datasets=DATASETS)),
    ],
    "An MLflow filter": [
        ("100,000", lambda on: search(on, filter=f"params.a = '{'x' * 100_000}'")),
        ("50", lambda on: search(on, filter=" and ".join(["metrics.a > 1"] * 51))),
    ],
    "A page of MLflow's search": [("50,000", lambda on: search(on, max_results=50_001))],
}
TOO_LARGE = {
    "An artifact or an included file": [("PUT", "/metaflow/default/files/Flow/data/00/" + "0" * 40, 101 * GIB)],
    "A request of W&B's or MLflow's": [
        ("POST", path, 33 * MIB) for path in ("/wandb/graphql", Mlflow.BASE + "runs/log-batch")
    ],
}
# The server refuses nothing here. It keeps or shows a part, or the limit is one of time.
NOT_REFUSED = ("Points that a formula", "Histograms in a heat map", "Files inside an exported", "A schedule's history")
NOT_REFUSED += ("Metrics that a version keeps", "W&B's signed address", "W&B's JSON for one table")
# These hold on the user's machine or on a node. test_records_long.py tests the first.
ELSEWHERE = ("Files of a version", "One TensorBoard event", "Event files that one task")


def test_each_documented_limit_is_here():
    sections = ("Metaflow", "Workspaces and reports", "Sweeps, schedules and the registry", "Other trackers")
    assert rows_without_a_case(sections, *CASES, *TOO_LARGE, *NOT_REFUSED, *ELSEWHERE) == []


@pytest.mark.parametrize("limit", CASES)
def test_the_server_refuses(on, limit):
    for words, send in CASES[limit]:
        answer = send(on)
        text = answer.text.partition("<main")[2] or answer.text
        # A form is shown again with its error, and GraphQL reports errors with the status 200.
        is_refusal = 400 <= answer.status_code < 500 or '"errors"' in text or 'role="alert"' in text
        assert is_refusal and words in text, (words, answer.status_code, text[:1500])


@pytest.mark.parametrize("limit", TOO_LARGE)
def test_a_large_body_is_refused_before_it_is_sent(capped, limit):
    assert {claimed_status(capped, *request) for request in TOO_LARGE[limit]} == {413}


def test_the_largest_requests_of_other_trackers_fit(on):
    now = round(time.time() * 1000)
    points = [{"key": "long", "step": step, "value": step / 7, "timestamp": now} for step in range(350_000)]
    on.mlflow.post("runs/log-batch", run_id=on.run, metrics=points)
    (latest,) = on.mlflow.post("runs/search", experiment_ids=["0"])["runs"][0]["data"]["metrics"]
    assert latest["step"] == 349_999
