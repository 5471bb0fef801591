"""Checks every route and socket, with each kind of caller, against access_table.txt."""

import base64
import json
import re
import time
import uuid
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from asgiref.sync import async_to_sync
from django.conf import settings
from django.db import connection, transaction
from django.test import Client
from django.urls import resolve

from pooldeck import __version__
from pooldeck.protocol.batch import Batch, Envelope, encode
from pooldeck_server.compute.entry import actions as entry
from pooldeck_server.compute.entry import notebooks, stacks
from pooldeck_server.core import writer
from pooldeck_server.fleet.environments.models import Environment
from pooldeck_server.fleet.pools.models import Pool
from pooldeck_server.integrations.wandb.versions import md5_of
from pooldeck_server.site.sockets import routing
from pooldeck_server.team.accounts import actions as accounts
from pooldeck_server.team.sign_on import actions as sign_on
from pooldeck_server.tracking.registry.models import Entry, Version
from pooldeck_server.tracking.reports import actions as reports
from pooldeck_server.tracking.reports import files
from pooldeck_server.tracking.reports.models import Report
from pooldeck_server.tracking.runs import bulk
from pooldeck_server.tracking.storage import uploads
from pooldeck_server.tracking.storage.stores import DiskStore
from tests.support import recipients
from tests.support.cluster import api_of, browser_of, downloaded
from tests.support.consumers import Socket, read_in_this_thread
from tests.support.fake_flow import content
from tests.support.routes import every_route
from tests.support.sample_data import PRIVATE, SampleData, code_archive, lock_body

# These tests are slow, and would give the same result on PostgreSQL.
pytestmark = pytest.mark.sqlite_only

BULK_ROUTES = ("/api/v1/runs/bulk/", "/api/v1/bulk-actions/")
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
STRANGERS = {"none", "outsider", "spare", "join"}
# These writes only record a token's last use or a browser's session.
HARMLESS_WRITES = re.compile(r'UPDATE "accounts_token" SET "last_used_at"|.*"django_session"')
ROW = re.compile(r"([A-Z]+) +(\S+) +([a-z ]+?)(?: \((\d+)\))?(?: +([A-Z]+|[{[].*))?")


def is_api(path):
    is_listed = re.match(r"/(api/v1/|metaflow/|mlflow/\w+/api/|wandb/(graphql|files/|-/|artifactsV2/))", path)
    return bool(is_listed) and path not in ("/api/v1/", "/api/v1/docs/")


class Row(NamedTuple):
    method: str
    path: str
    allowed: set
    status: int
    body: str


def read_table(values):
    groups, rows = {"nobody": []}, []

    def spelt_out(words):
        return {caller for word in words for caller in (spelt_out(groups[word]) if word in groups else [word])}

    for line in Path(__file__).with_name("access_table.txt").read_text().splitlines():
        if group := re.fullmatch(r"(\w+) += (.*)", line):
            groups[group[1]] = group[2].split()
        elif line and not line.startswith("#"):
            method, path, who, status, body = ROW.fullmatch(line).groups("")
            path, body = (re.sub(r"{(\w+)}", lambda name: str(values[name[1]]), text) for text in (path, body))
            rows.append(Row(method, path, spelt_out(who.split()), int(status or 0), body))
    return rows


class Walk:
    def __init__(self, sample):
        self.tokens = {name: accounts.create_token(user, "walk")[1] for name, user in sample.users.items()}
        self.tokens |= {"task": sample.task_token, "node": sample.agent.credential, "spare": sample.spare.credential}
        self.tokens |= {"join": sample.join_token[1], "none": ""}
        cookie = settings.SESSION_COOKIE_NAME
        self.cookies = {
            name: f"{cookie}={browser_of(user).cookies[cookie].value}" for name, user in sample.users.items()
        }
        self.sample, admin = sample, sample.cluster.admin
        accounts.create_user(admin, "robot", is_service=True)
        new_path, new_content = content("Flow", b"new")
        opening = {"attempt": str(uuid.uuid4()), "run": str(uuid.uuid4()), "started_at": time.time()}
        self.bodies = {
            "CODE": code_archive(),
            "CONTENT": new_content,
            "LOCK": json.dumps(lock_body("2.12.0")),
            "OPENING": json.dumps(sample.script.opening | opening | {"sent_at": time.time()}),
            "BATCH": Envelope(sample.script.opening["attempt"], sample.script.seq + 1, 0).wrap(encode(Batch())),
        }
        run, new_upload = sample.running, uploads.NewUpload("0" * 64, size_bytes=2)
        upload = uploads.advance(sample.users["owner"], run.row.project, new_upload, sample.cluster.now)
        owner, now = sample.users["owner"], sample.cluster.now
        dump = stacks.take(owner, run.row, now)
        # Anyone may open the shared report, so it has nothing private.
        report, blank = Report.objects.get(pk=sample.report.pk), reports.create(owner, run.row.project, "Open")
        file = {"sha256": report.kept_files.get().blob.sha256, "type": "image/png"}
        spare_lock = lock_body("2.11.0")
        spare_lock["declaration"]["name"] = "spare/requirements.txt"
        api_of(owner).post("/api/v1/locks/", spare_lock)
        self.rows = read_table(
            {name: getattr(sample, name).number for name in ("script", "failed", "running")}
            | {"running_id": run.row.uuid, "task": run.attempt.task_id, "attempt": run.attempt.uuid}
            | {"script_attempt": sample.script.opening["attempt"], "waiting": sample.waiting, "file": sample.file["id"]}
            | {"flow": sample.flow.id, "step_task": sample.step_task, "open": sample.open_flow.id}
            | {"open_task": sample.open_task.rpartition("/")[2], "stored": sample.stored_path, "new_content": new_path}
            | {
                "lock": sample.lock,
                "code": sample.code_sha256,
                "token": sample.token["id"],
                "recipient": sample.recipient,
            }
            | {"shape": Pool.objects.get(name="empty").shapes.get().pk, "version": __version__}
            | {"dump": dump.pk, "stacks_entry": dump.entries.get().uuid, "notebook": notebooks.submit(owner).pk}
            | {"entry": entry.enter(owner, run.row, now, "shell").uuid}
            | {"unused_environment": Environment.objects.get(name="spare/requirements.txt").pk}
            | {"report": report.pk, "view": sample.view.pk, "shared": reports.create_link(owner, blank, 1, now)}
            | {
                "report_file": files.Signed(report, "").url_of(file),
                "shared_file": files.Signed(blank, "").url_of(file),
            }
            | {"sweep": sample.sweep, "schedule": sample.schedule, "model_version": sample.version["id"]}
            | {"model": Entry.objects.get().pk, "weights": sample.version["files"][0]["checksum"]}
            | {name: getattr(sample, name) for name in ("experiment", "client_run", "logged_model", "draft")}
            | {
                "version_id": (version := Version.objects.get(number=1)).uuid.hex,
                "signed_upload": sample.wandb.upload_address("a"),
            }
            | {"weights_md5": base64.b64decode(md5_of(version.contents.get().blob)).hex()}
            | {"signed_download": sample.wandb.download_address("empty")}
            | {"login_code": (login := sign_on.begin_login("laptop", "", now))[0].code, "login_secret": login[1]}
            | {"upload": upload.id, "new_hash": new_upload.sha256}
            | {"bulk_action": bulk.start(sample.users["owner"], "cancel", range(1000, 1200)).id}
            | {"link": accounts.create_sign_in_link(sample.cluster.admin, sample.users["viewer"].user)}
        )
        self.requests = [row for row in self.rows if row.method in METHODS]

    def ask(self, caller, method, path, body=""):
        """Send a request and roll it back. Return the response, its text and its database writes."""
        is_page = not is_api(path) and path != "/metrics"
        client, writes = Client(), []
        if is_page and caller in self.cookies:
            client.cookies.load(self.cookies[caller])
        headers = (
            {"Authorization": f"Bearer {self.tokens[caller]}"} if self.tokens[caller] and not client.cookies else {}
        )

        def noting(execute, sql, params, many, context):
            result, verb = execute(sql, params, many, context), sql.split(maxsplit=1)[0]
            has_written = verb == "INSERT" or (verb in ("UPDATE", "DELETE") and context["cursor"].rowcount)
            if has_written and not HARMLESS_WRITES.match(sql):
                writes.append(sql)
            return result

        with transaction.atomic():
            with connection.execute_wrapper(noting):
                if is_page and method == "POST":
                    response = client.post(path, json.loads(body or "{}"), headers=headers)
                else:
                    data = self.bodies.get(body, body or ("" if method == "GET" else "{}"))
                    response = client.generic(method, path, data, "application/json", headers=headers)
                text = (downloaded(response) if response.streaming else response.content).decode(errors="replace")
            transaction.set_rollback(True)
        return response, text, writes


@pytest.fixture
def walk(cluster, monkeypatch):
    # A rollback would not bring a deleted file back.
    monkeypatch.setattr(DiskStore, "remove", lambda *_: None)
    with recipients.webhook() as hook:
        yield Walk(SampleData(cluster, hook.url))


def is_refusal(response):
    is_sent_to_sign_in = response.status_code == 302 and re.match(r"/(sign-in|admin/login)/\?next=", response.url)
    return bool(is_sent_to_sign_in) or response.status_code in (401, 403, 404)


def breach_of(row, caller, response, text, writes):
    if caller in STRANGERS and PRIVATE in text.lower().replace(row.path.lower(), ""):
        return "saw another project's data"
    if caller in row.allowed:
        is_accepted = response.status_code == row.status if row.status else response.status_code < 400
        return None if is_accepted and not is_refusal(response) else "was not let in"
    if writes:
        return f"wrote {writes[0][:80]}"
    # A form shows its refusal on a page, so a successful status does not mean that it acted.
    is_form = row.method == "POST" and not is_api(row.path)
    is_bulk = row.method == "POST" and row.path in BULK_ROUTES and response.status_code == 200
    return None if is_refusal(response) or is_bulk or (is_form and response.status_code < 400) else "was let in"


def test_each_caller_may_do_what_the_table_says_and_no_more(walk):
    breaches = []
    for row in walk.requests:
        for caller in walk.tokens:
            response, text, writes = walk.ask(caller, row.method, row.path, row.body)
            if breach := breach_of(row, caller, response, text, writes):
                breaches.append(f"{row.method} {row.path}: {caller} {breach} ({response.status_code} {text[:120]!r})")
    assert not breaches, "\n".join(breaches)


@pytest.mark.parametrize(
    ("limits", "like"),
    [({"project": "default"}, "lead"), ({"project": "other"}, "outsider"), ({"is_read_only": True}, "viewer")],
)
def test_a_limited_token_of_an_admin_may_do_no_more_than_the_role_that_it_is_like(walk, limits, like):
    walk.tokens[like] = accounts.create_token(walk.sample.cluster.admin, "limited", **limits)[1]
    breaches = []
    for row in (row for row in walk.requests if is_api(row.path) or row.path == "/metrics"):
        response, text, writes = walk.ask(like, row.method, row.path, row.body)
        # It may not do what belongs to the whole account, and the admin may use every pool.
        is_of_account = re.match(r"/api/v1/(tokens|sign-in-links|alert|login-agents|bulk-actions/.)", row.path)
        breach = "wrote" if like == "viewer" and writes and "none" not in row.allowed else None
        breach = breach or breach_of(row, like, response, text, writes)
        if breach and not (breach == "was not let in" and (is_of_account or row.method != "GET")):
            breaches.append(f"{row.method} {row.path}: {breach} ({response.status_code} {text[:120]!r})")
    assert not breaches, "\n".join(breaches)


def test_the_table_has_every_route_and_every_method_that_writes(walk):
    listed = {(resolve(urlsplit(row.path).path).route, row.method): row.path for row in walk.requests}
    paths = {route: path for (route, _), path in listed.items()}
    # One rule guards all of Django's admin, and test_access.py tries each of its pages.
    assert {route for route in every_route() if not route.startswith("admin/")} - paths.keys() == set()
    for route, path in paths.items():
        for method in (method for method in (*METHODS, "OPTIONS") if (route, method) not in listed):
            response, _, writes = walk.ask("admin", method, path)
            assert not writes and response.status_code < 500, (method, path)
            assert not is_api(path) or response.status_code >= 400, (method, path)


async def open_socket(path, headers, topic=None):
    """Return whether the socket was accepted and, if a topic is given, sent that topic's snapshot."""
    socket = Socket(path, headers)
    is_accepted = await socket.is_accepted()
    if is_accepted and topic:
        await socket.ask({"subscribe": topic})
        is_accepted = (await socket.answer())["type"] == "snapshot"
    await socket.leave()
    return is_accepted


def test_each_socket_and_topic_lets_in_whom_the_table_says(walk, monkeypatch):
    read_in_this_thread(monkeypatch)
    monkeypatch.setattr(writer, "submit", lambda *_, **__: None)
    rows = [row for row in walk.rows if row.method not in METHODS]
    sockets = {f"/{route.pattern}" for route in routing.router.routes if str(route.pattern)}
    assert sockets <= {re.sub(r"[0-9a-f-]{36}", "<uuid:id>", row.path) for row in rows}
    for row in (row for row in rows if row.method != "ENTRY"):
        path, topic = ("/ws/live/", row.path) if row.method == "TOPIC" else (row.path, None)
        by_token = {name: [(b"authorization", f"Bearer {token}".encode())] for name, token in walk.tokens.items()}
        own = [(b"host", b"deck"), (b"origin", b"http://deck")]
        by_cookie = {name: [*own, (b"cookie", cookie.encode())] for name, cookie in walk.cookies.items()}
        for ways in (by_token, by_cookie):
            let_in = {name for name, headers in ways.items() if async_to_sync(open_socket)(path, headers, topic)}
            assert let_in == row.allowed & ways.keys(), row.path


def test_an_entry_lets_in_its_own_user_and_node_once_each(walk, monkeypatch):
    read_in_this_thread(monkeypatch)
    (row,) = (row for row in walk.rows if row.method == "ENTRY")
    ways = {name: [(b"authorization", f"Bearer {token}".encode())] for name, token in walk.tokens.items()}
    ways |= {f"page of {name}": [(b"cookie", cookie.encode())] for name, cookie in walk.cookies.items()}

    async def try_all():
        accepted = []
        for name in [*ways, *ways]:
            socket = Socket(row.path, ways[name])
            accepted += [(name, socket)] if await socket.is_accepted() else []
        for _, socket in accepted:
            await socket.leave()
        return sorted(name for name, _ in accepted)

    assert async_to_sync(try_all)() == sorted(row.allowed)
