"""Measures a shell's echo, a tunnel's effect on heartbeats, and the start of a job that installs its own project."""

import json
import os
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import pexpect

from benchmarks.harness import Result, p95, running_site
from tests.support import projects
from tests.support.site import POOLDECK, Site

KEYS, JOBS, FLOOD_SECONDS = 200, 15, 10
SINK = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print("port", server.getsockname()[1])
peer = server.accept()[0]
while peer.recv(1 << 20):
    pass
__import__("time").sleep(600)
"""


def _echo_ms(site: Site, run: str) -> list[float]:
    shell = pexpect.spawn(POOLDECK[0], [*POOLDECK[1:], "shell", run], env=site.env())
    shell.delaybeforesend = shell.delayafterread = None
    shell.expect(r"\[task\].*[$#] ")
    spans = []
    for _ in range(KEYS):
        began = time.perf_counter()
        shell.send("z")
        shell.expect_exact("z")
        spans.append(1000 * (time.perf_counter() - began))
        time.sleep(0.01)
    shell.close()
    return spans


def _flood(site: Site, run: str) -> Iterator[Result]:
    forwarding = site.spawn([*POOLDECK, "forward", run, site.wait_for_line(run, "port")])
    site.wait_for_output(forwarding, "leads to")
    port, sent_bytes = int(site.output(forwarding).split()[0].partition(":")[2]), [0]

    def send() -> None:
        deadline, piece = time.monotonic() + FLOOD_SECONDS, os.urandom(1 << 16)
        with socket.create_connection(("127.0.0.1", port)) as connection:
            while time.monotonic() < deadline:
                connection.sendall(piece)
                sent_bytes[0] += len(piece)

    (sender := threading.Thread(target=send)).start()
    beats = set()
    while sender.is_alive():
        beats.add(datetime.fromisoformat(site.get("nodes/")["results"][0]["last_seen_at"]).timestamp())
        time.sleep(0.2)
    gaps = [later - earlier for earlier, later in zip(sorted(beats), sorted(beats)[1:], strict=False)]
    detail = f"they are sent once a second; the tunnel carried {sent_bytes[0] / FLOOD_SECONDS / 1e6:.0f} MB/s"
    yield Result("Longest gap between heartbeats beside a full tunnel", max(gaps), " s", 1.2, detail)


def _project_start_ms(site: Site) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        text = projects.project("app", "six", more='[project.scripts]\ntrain = "app:main"')
        source = "def main():\n    import time; print(time.time())"
        projects.write(Path(folder), {"pyproject.toml": text, "src/app/__init__.py": source})
        first = site.cli("submit", "--json", "--wait", "--env", "pyproject.toml", "--", "train", cwd=folder)
    spans = []
    for _ in range(JOBS):
        time.sleep(0.5)
        run = site.post(f"runs/{json.loads(first.stdout)['id']}/rerun/")
        time.sleep(0.7)  # Polling now would compete with what is measured.
        spans.append(
            1000 * (float(site.wait_for_line(run["id"], "")) - datetime.fromisoformat(run["created_at"]).timestamp())
        )
    return spans


def measure() -> Iterator[Result]:
    with running_site() as site:
        starts = _project_start_ms(site)
        yield Result(
            "Job accepted to its project's command running",
            statistics.median(starts),
            " ms",
            300,
            f"slowest {max(starts):.0f} ms",
        )
        run = site.wait_for(site.submit(SINK), "running")["id"]
        echoes = _echo_ms(site, run)
        yield Result("A shell's echo, p95", p95(echoes), " ms", 50, f"median {statistics.median(echoes):.1f} ms")
        yield from _flood(site, run)
