"""A real server and the real CLI refuse requests past each documented limit, with little memory to spare."""

import contextlib
import json
import re
import resource
import subprocess
import time

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from pooldeck.protocol import VERSION, messages
from pooldeck.protocol.limits import GIB, MIB
from tests.support.limits import SPARE_BYTES, claimed_status, rows_without_a_case
from tests.support.sample_data import lock_body
from tests.support.site import POOLDECK
from tests.support.sockets import connect_socket, next_message, subscribe

JOB = {"command": ["true"], "pool": "lab"}
ADDRESS = {"server_url": "http://127.0.0.1:9"}
SHA = "0" * 64
# Each key is the start of a row in the docs' table of limits. An integer body is a claimed Content-Length.
REQUESTS = {
    "Uploaded folder": [("PUT", f"projects/default/code/{SHA}/", GIB)],
    "A logged file": [("PUT", f"runs/1/artifacts/?name=a&sha256={SHA}", 101 * GIB)],
    "A batch of records": [("PUT", "attempts/00000000-0000-4000-8000-000000000000/batches/", 9 * MIB)],
    "A lock": [("POST", "locks/", 17 * MIB), ("PUT", "locks/", 17 * MIB)],
    "Any other request body": [("POST", "jobs/", 3 * MIB), ("POST", "jobs/", "[" * MIB)],
    "Command": [("POST", "jobs/", JOB | {"command": words}) for words in (["x"] * 4097, ["x" * 100_001])],
    "Name of a flow": [("POST", "jobs/", JOB | {"flow": name}) for name in ("x" * 201, "a\nb")],
    "Name of a project": [("POST", route, {"name": "x" * 64}) for route in ("projects/", "pools/")],
    "Jobs submitted together": [
        ("POST", "jobs/bulk/", {"pool": "lab", "jobs": jobs})
        for jobs in ([{"command": ["true"]}] * 10_001, [{"command": ["true"], "retries": n} for n in range(101)])
    ],
    "A job": [
        ("POST", "jobs/", JOB | request)
        for request in (
            *({"gpus": 100_001}, {"nodes": 1001}, {"retries": 101}),
            *({"gpus": 1, "gpu_type": "x" * 101}, {"output_path": "/" + "x" * 1000}),
        )
    ],
    "A job's variables": [
        ("POST", "jobs/", JOB | {"variables": given})
        for given in ({f"V{n}": "" for n in range(201)}, {"V": "x" * 100_001})
    ],
    "Jobs in an array": [("POST", "jobs/", JOB | {"after": ["1"] * 10_001})],
    "Name of an image": [("POST", "jobs/", JOB | {"image": "x" * 501})],
    "Benchmark": [("POST", "benchmarks/", {"pool": "lab"} | one) for one in ({"dim": 65_537}, {"seconds": 86_401})],
    "A pool's settings": [("PATCH", "pools/lab/", {"grace_seconds": 3601})],
    "A list in an engine's": [
        ("POST", "pools/", {"name": "k", "backend": "kubernetes", "settings": ADDRESS | {"pull_secrets": ["a"] * 101}})
    ],
    "Secrets of a project": [("PUT", "projects/default/secrets/A/", {"value": "x" * (32 * 1024 + 1)})],
    "Life of a user's token": [
        ("POST", "tokens/", {"name": "a", "days": 3651}),
        ("POST", "pools/lab/join-tokens/", {"hours": 24 * 367}),
    ],
    "Buckets of a series": [
        ("GET", "runs/1/series/?name=a&buckets=100001", ""),
        ("GET", "series/?name=a&runs=1&buckets=2001", ""),
    ],
    "Filter": [
        ("GET", f"runs/?filter={text}", "")
        for text in (
            *("a=" + "1" * 4000, "+and+".join(["a=1"] * 51)),
            *("(" * 11 + "a=1" + ")" * 11, f"a+in+({','.join(['1'] * 201)})"),
        )
    ],
    "Columns": [("GET", f"runs/export/?{'&'.join(f'column=metrics.m{n}' for n in range(101))}", "")],
    "Runs in a comparison": [
        ("GET", f"series/?name=a&runs={','.join(map(str, range(1, 102)))}", ""),
        ("POST", "runs/bulk/", {"action": "cancel", "numbers": list(range(1, 100_002))}),
    ],
}
FILES = {
    "Experiment file": [
        ("train", "big.isc", 4 * GIB),
        ("train", "keys.isc", "".join(f"k{n} = 1\n" for n in range(101))),
    ],
    "Environment file": [
        ("env inspect", "requirements.txt", 4 * GIB),
        ("env inspect", "requirements.txt", "a" * 100_001),
    ],
    "Uploaded folder": [("submit", "data.bin", 4 * GIB)],
}
WITH_OWN_TESTS = ("Jobs waiting", "GPUs on a node", "Recipients", "Topics", "Wrong passwords")
# These rows have no case here. An Estimator's limits are those of a logged file and a worker count that its caller
# checks. tests/tracking/files/test_files.py tests PostgreSQL's limit, and tests/tracking/storage/test_parts.py that of
# uploads. tests/engines/test_xshards.py and tests/compute/engines/test_login_agents.py test the last two.
ELSEWHERE = ("An Estimator's", "On PostgreSQL", "Unfinished uploads", "XShards", "Slurm pools")
# These limits hold on a node or on the user's machine, and not in the server.
ELSEWHERE += ("A project's own lock", "Connections through one", "A stack dump")
FILL_THE_QUEUE = """
    import copy, uuid, django
    django.setup()
    from pooldeck_server.tracking.runs.models import Job, Run, Task

    def copies(row, changes):
        made = [copy.copy(row) for _ in changes]
        for one, fields in zip(made, changes):
            vars(one).update(id=None, uuid=uuid.uuid4(), **fields)
        return type(row).objects.bulk_create(made)

    job = Job.objects.get(pool__name="full")
    runs = copies(job.run, [{}] * 9999)
    jobs = copies(job, [{"run_id": run.pk} for run in runs])
    copies(job.tasks.get(), [{"run_id": one.run_id, "job_id": one.pk} for one in jobs])
"""


def test_a_lock_may_be_larger_than_other_bodies(capped):
    body = lock_body()
    body["declaration"]["files"] |= {f"part-{number}.txt": "#" * MIB for number in range(3)}
    assert capped.api.post("locks/", json=body).status_code == 200


def test_each_documented_limit_is_here():
    assert rows_without_a_case(("Requests", "Jobs"), *REQUESTS, *FILES, *WITH_OWN_TESTS, *ELSEWHERE) == []


@pytest.mark.parametrize("limit", REQUESTS)
def test_the_server_refuses(capped, limit):
    for method, path, body in REQUESTS[limit]:
        if isinstance(body, int):
            assert claimed_status(capped, method, f"/api/v1/{path}", body) == 413, path
            continue
        content, kind = body if isinstance(body, str) else json.dumps(body), {"Content-Type": "application/json"}
        refusal = capped.api.request(method, path, content=content, headers=kind)
        detail = refusal.json().get("detail", "")
        assert refusal.status_code == 400 and "Unknown" not in detail and len(detail) < 1000, (path[:80], detail)


@pytest.mark.parametrize(
    ("command", "name", "content"),
    [case for cases in FILES.values() for case in cases],
    ids=lambda value: str(value)[:16],
)
def test_the_cli_refuses(capped, tmp_path, command, name, content):
    with (tmp_path / name).open("w") as file:
        file.truncate(content) if isinstance(content, int) else file.write(content)
    done = subprocess.run(
        [*POOLDECK, *command.split(), name],
        cwd=tmp_path,
        env=capped.env(),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, [SPARE_BYTES] * 2),
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert re.search(r"\b(1 MB|200 MB|100|100,000)\b", done.stderr), done.stderr


def test_a_node_of_too_many_gpus(capped):
    credential = capped.post("nodes/join/", pool="vast", name="vast")["credential"]
    gpus = [messages.GpuInfo(f"GPU-{index}", index, "Test Card", GIB) for index in range(257)]
    with (
        connect_socket(capped, "ws/agent/", credential) as agent,
        pytest.raises(ConnectionClosed, match="out of range"),
    ):
        agent.send(messages.dumps(messages.Hello(VERSION, "0", "vast", "Linux", "linux-x86_64", 8, GIB, gpus=gpus)))
        agent.send(messages.dumps(messages.Status(time.time())))
        agent.recv(30)


def test_too_many_recipients(capped):
    hooks = [{"address": f"http://127.0.0.1:9/{number}", "kinds": ["nan_loss"]} for number in range(101)]
    assert [capped.api.post("alert-recipients/", json=hook).status_code for hook in hooks] == [201] * 100 + [409]


def test_too_many_wrong_passwords(capped):
    with httpx.Client(base_url=capped.url, timeout=60, trust_env=False) as browser:
        browser.get("/sign-in/")
        form = {"username": "ada", "password": "wrong", "csrfmiddlewaretoken": browser.cookies["pooldeck_csrf"]}
        assert [browser.post("/sign-in/", data=form).status_code for _ in range(11)] == [200] * 10 + [429]


def test_too_many_waiting_jobs_and_topics(capped):
    capped.post("pools/", name="full")
    capped.post("pools/full/shapes/", cpus=1, memory_bytes=GIB)
    capped.submit("pass", pool="full")
    capped.run_script(FILL_THE_QUEUE, DJANGO_SETTINGS_MODULE="pooldeck_server.core.settings")
    refusal = capped.api.post("jobs/", json=JOB | {"pool": "full"})
    assert (refusal.status_code, "10,000 jobs" in refusal.text) == (409, True)
    with contextlib.closing(capped.browser()) as browser:
        assert browser.get("/compute/queue/").status_code == 200

    runs = capped.get("runs/", page_size=1000)["results"]
    with connect_socket(capped, token=capped.token) as viewer:
        for run in runs:
            viewer.send(json.dumps({"subscribe": f"log/run/{run['id']}"}))
        assert {next_message(viewer)["type"] for _ in runs} == {"snapshot"}
        assert "1000" in json.dumps(subscribe(viewer, "pools"))
