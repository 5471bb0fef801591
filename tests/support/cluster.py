"""Runs the server's real actions and database in the test's process, with fake agents and a fake clock."""

import functools
import hashlib
import time
import uuid
import warnings
from datetime import timedelta
from urllib.parse import urlencode

from django.test import Client
from django.utils import timezone
from rest_framework.test import APIClient

from pooldeck.protocol.batch import Batch, Column, Ended, Envelope, Started, encode
from pooldeck.protocol.health import Checked, Conditions, GpuCondition
from pooldeck.protocol.messages import GpuInfo, Hello, Status
from pooldeck_server.compute.agents import batches, handlers, liveness
from pooldeck_server.compute.jobs.admission import CommandRequest, submit_command
from pooldeck_server.compute.scheduling.dispatch import Dispatcher
from pooldeck_server.core.background import slices
from pooldeck_server.fleet.pools import joining
from pooldeck_server.integrations.metaflow import ended_runs
from pooldeck_server.team.accounts import actions as accounts
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project
from pooldeck_server.tracking.runs import actions as runs
from pooldeck_server.tracking.runs.models import Run
from tests.support.traces import as_batch

GIB = 1024**3


def api_with(token):
    client = APIClient()
    if token:
        client.credentials(HTTP_AUTHORIZATION=f"Bearer {token}")
    return client


def api_of(caller):
    return api_with(accounts.create_token(caller, "test")[1])


def browser_of(caller):
    client = Client()
    client.force_login(caller.user)
    return client


def downloaded(response):
    assert response.status_code in (200, 206), response.content
    # Django warns when its synchronous test client reads an asynchronous response.
    with warnings.catch_warnings(action="ignore"):
        return b"".join(response)


def columns(series):
    """Convert {name: {step: value}} to columns whose steps are one second apart."""
    made = {name: Column() for name in series}
    for name, points in series.items():
        for step, value in points.items():
            made[name].append(step, 1000 * step, value)
    return made


def handle_status(link, status, now):
    (answer,) = handlers.handle_statuses([handlers.Heartbeat(link, status, now)])
    if isinstance(answer, Exception):
        raise answer


def _wanted(link, now):
    (answer,) = handlers.wanted_of([link], now)
    if isinstance(answer, Exception):
        raise answer
    return answer


class Cluster:
    """Gives a test an admin, an API client and a clock (`now`). Nothing is scheduled until the test calls `tick`."""

    def __init__(self):
        self.now = self.listening_since = timezone.now()
        self.admin = Caller(accounts.ensure_first_admin())
        self.api, self.dispatcher = api_of(self.admin), Dispatcher()

    def add_user(self, username, **roles):
        user = accounts.create_user(self.admin, username)
        for project, role in roles.items():
            accounts.set_role(self.admin, Project.objects.get_or_create(name=project)[0], username, role)
        return Caller(user)

    def add_node(self, name="node-1", pool="lab", **hardware):
        agent = FakeAgent(self, *joining.join(self.admin, pool, name))
        agent.greet(**hardware)
        return agent

    def submit(self, by=None, **request):
        run = submit_command(by or self.admin, CommandRequest(**{"command": ["python", "train.py"], **request}))
        return FakeRun(self, run.pk)

    def gang(self, **request):
        run = self.submit(**request)
        self.tick()
        run.start_ranks()
        return run

    def wait(self, seconds, *heard):
        """Advance the clock, send a heartbeat from each of the given agents, and run the scheduler."""
        self.now += timedelta(seconds=seconds)
        for agent in heard:
            agent.beat()
        self.tick()

    def running(self, **request):
        run = self.submit(**request)
        self.tick()
        run.start()
        return run

    def script(self, by=None, **opening):
        return FakeScript(self, api_of(by) if by else self.api, **opening)

    def finished(self, params=None, metrics=None, flow="train", project="default", by=None, **description):
        """Return a script's completed run. Each metric is one value or a list of values."""
        script = self.script(by, flow=flow, project=project)
        script.describe(params=params or {}, **description)
        lists = {name: value if isinstance(value, list) else [value] for name, value in (metrics or {}).items()}
        script.send(Batch(metrics=columns({name: dict(enumerate(values)) for name, values in lists.items()})))
        script.exit()
        return script

    def tick(self, seconds=0):
        """Advance the clock, and run the liveness checks and the scheduler once."""
        self.now = max(self.now, timezone.now()) + timedelta(seconds=seconds)
        liveness.mark_silent_nodes(self.now, self.listening_since)
        liveness.give_up_on_silent_nodes(self.now, self.listening_since)
        liveness.mark_silent_attempts(self.now, self.listening_since)
        ended_runs.clean_up(self.now, self.listening_since)
        while self.dispatcher.turn(self.now):
            pass

    def work(self):
        """Do all background jobs that are due by the test's clock."""
        slices.run_due(self.now)

    def get(self, path, **query):
        response = self.api.get(f"/api/v1/{path}", query)
        assert response.status_code == 200, response.content
        return response.json()


class FakeAgent:
    """Calls the server's handlers as a node's agent would."""

    def __init__(self, cluster, node, credential):
        self.cluster, self.node, self.credential = cluster, node, credential
        self.link = handlers.Link(node.pk, node.credential_digest, uuid.uuid4().hex)

    def greet(self, gpus=0, simulated=False, models=(), **changes):
        cards = [
            GpuInfo(f"GPU-{self.node.name}-{i}", i, model, 24 * GIB, "8.6", 300, simulated)
            for i, model in enumerate(models or ["Test Card"] * gpus)
        ]
        machine = {"protocol": 1, "hostname": "h", "cpus": 8, "memory_bytes": 64 * GIB, "isolated": True, **changes}
        hello = Hello(agent_version="0", os="Linux", platform="linux-x86_64", gpus=cards, **machine)
        handlers.handle_hello(self.link, hello, Status(self.cluster.now.timestamp(), 5.0, GIB), self.cluster.now)

    def beat(self, clock_error_seconds=0, **status):
        handle_status(self.link, Status(self.cluster.now.timestamp() + clock_error_seconds, **status), self.cluster.now)

    @property
    def due_checks(self):
        """Return the GPU checks that are due, by GPU index."""
        checks = _wanted(self.link, self.cluster.now).checks
        return {int(check.gpu.rpartition("-")[2]): check for check in checks if not check.due_in_seconds}

    def check(self, index, rate=None, **facts):
        check = self.due_checks[index]
        facts = {"torch": "2.13.0", **({"squarings_per_second": rate} if rate else {}), **facts}
        handlers.handle_check(self.link, Checked(check.gpu, check.number, facts), self.cluster.now)

    def report(self, index, **condition):
        conditions = Conditions({f"GPU-{self.node.name}-{index}": GpuCondition(**condition)})
        handlers.handle_conditions(self.link, conditions, self.cluster.now)

    def gpu(self, index):
        found = self.cluster.get("gpus/", node=self.node.name)["results"]
        return next(gpu for gpu in found if gpu["index"] == index)

    @property
    def wanted(self):
        return _wanted(self.link, self.cluster.now).assignments


class FakeRun:
    """Sends the batches that a supervisor would send for a run's only task, or for one rank of a gang."""

    def __init__(self, cluster, number, rank=None):
        self.cluster, self.number, self.rank, self.seq = cluster, number, rank, 0
        self.read_seconds = 0

    @functools.cached_property
    def ranks(self):
        return [FakeRun(self.cluster, self.number, rank) for rank in range(self.job.nodes)]

    @property
    def job(self):
        return self.row.jobs.get()

    @property
    def states(self):
        return list(self.row.tasks.values_list("state", flat=True))

    @property
    def assignment(self):
        wanted = _wanted(self._link, self.cluster.now).assignments
        return next(one for one in wanted if one.attempt == str(self.attempt.uuid))

    @property
    def _link(self):
        node = self.attempt.node
        return handlers.Link(node.pk, node.credential_digest, node.connection)

    @property
    def row(self):
        return Run.objects.get(pk=self.number)

    @property
    def attempt(self):
        return self.row.attempts.filter(
            task__has_joined=False, **({} if self.rank is None else {"task__rank": self.rank})
        ).last()

    @property
    def shown(self):
        return self.cluster.get(f"runs/{self.number}/")

    @property
    def state(self):
        return self.row.state

    def deliver(self, body, seq, previous):
        message = Envelope(str(self.attempt.uuid), seq, previous).wrap(body)
        (answer,) = batches.handle_batches([batches.Sent.read(self._link.node_id, message, self.cluster.now)])
        return answer

    def send(self, batch):
        self.seq += 1
        return self.deliver(batch if isinstance(batch, bytes) else encode(batch), self.seq, self.seq - 1)

    def start(self, clock_error_seconds=0, **report):
        if self.attempt.number > 1 and self.attempt.state == "assigned":
            self.seq = self.read_seconds = 0
        self.send(Batch(started=Started(self.cluster.now.timestamp() + clock_error_seconds, **report)))

    def start_ranks(self):
        for rank in self.ranks:
            rank.start(master_port=20_000)

    def stop_ranks(self):
        """Report the exit of each rank that the server has asked to stop."""
        for rank in self.ranks:
            if rank.attempt.state != "ended" and not rank.attempt.node.silent and rank.assignment.stop:
                rank.exit(None, max(0.001, (self.cluster.now - rank.attempt.origin).total_seconds()), "cancelled")

    def log(self, **series):
        return self.send(Batch(metrics=columns(series)))

    def read(self, *traces, seconds_per_batch=20, others=()):
        """Send one trace for each GPU while the clock advances. `others` pairs further ranks with their traces."""
        for start in range(0, len(traces[0]), seconds_per_batch):
            for rank, own in ((self, traces), *others):
                attempt = rank.attempt
                parts = [trace[start : start + seconds_per_batch] for trace in own]
                first, rank.read_seconds = rank.read_seconds + 1, rank.read_seconds + len(parts[0])
                self.cluster.now = max(self.cluster.now, attempt.origin + timedelta(seconds=rank.read_seconds))
                rank.send(as_batch({gpu.index: part for gpu, part in zip(attempt.own_gpus, parts, strict=True)}, first))

    def describe(self, **description):
        return self.send(Batch(descriptions=[description]))

    def print(self, *texts, stream=0):
        batch = Batch()
        batch.lines.texts += texts
        batch.lines.times_ms.extend([0] * len(texts))
        batch.lines.streams += bytes([stream]) * len(texts)
        return self.send(batch)

    def exit(self, code=0, seconds=1.0, reason="exited", message=""):
        self.send(Batch(ended=Ended(reason, seconds, code, message=message)))

    def cancel(self):
        runs.cancel(self.cluster.admin, self.row)

    def series(self, name, **query):
        return self.cluster.get(f"runs/{self.number}/series/", name=name, **query)

    def upload(self, name, content, api=None, **fields):
        query = urlencode({"name": name, "sha256": hashlib.sha256(content).hexdigest(), **fields})
        path = f"/api/v1/runs/{self.number}/artifacts/?{query}"
        return (api or self.cluster.api).put(path, content, content_type="application/octet-stream")


class FakeScript(FakeRun):
    """Reports a run over HTTP, as the sender of a script outside any pool would."""

    def __init__(self, cluster, api, age_seconds=0, **opening):
        ids = {"attempt": str(uuid.uuid4()), "run": str(uuid.uuid4())}
        self.api, self.age_seconds = api, age_seconds
        self.opening = {**ids, "project": "default", "flow": "train", "host": "laptop", **opening}
        self.id = self.opening["run"]
        self.response = self.open()
        super().__init__(cluster, Run.objects.filter(uuid=self.id).values_list("pk", flat=True).first())

    def open(self):
        # The script's clock is a year slow, to show that the server corrects for it.
        now = time.time() - 365 * 86400
        return self.api.post(
            "/api/v1/attempts/", {**self.opening, "started_at": now - self.age_seconds, "sent_at": now}
        )

    def deliver(self, body, seq, previous):
        message = Envelope(self.opening["attempt"], seq, previous).wrap(body)
        path = f"/api/v1/attempts/{self.opening['attempt']}/batches/?position={100 * seq}"
        return self.api.put(path, message, content_type="application/octet-stream").json()
