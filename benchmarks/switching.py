"""Gives MLflow's own client the same work on both servers, and measures the import of TensorBoard files."""

import contextlib
import http.server
import json
import os
import subprocess
import threading
import time
from collections.abc import Iterator

from benchmarks.harness import Result
from benchmarks.trackers.base import Tracker, wait_for_quiet
from benchmarks.trackers.ours import Pooldeck
from benchmarks.trackers.peers import Mlflow
from benchmarks.tracking import running
from tests.support import event_files
from tests.support.site import POOLDECK

RUNS, POINTS = 10_000, 500_000
_CLIENT = """
import json, statistics, sys, time, mlflow
from mlflow.entities import Metric
client = mlflow.MlflowClient()

def median_seconds(work, times):
    spans = []
    for number in range(times):
        began = time.perf_counter()
        work(number)
        spans.append(time.perf_counter() - began)
    return statistics.median(spans)

def search(_):
    order = ["metrics.`val/acc` DESC"]
    assert len(client.search_runs([sys.argv[1]], "metrics.`val/acc` > 0.5", max_results=100, order_by=order)) == 100

def log(rows):
    def work(number):
        now, steps = round(time.time() * 1000), range(number * rows, (number + 1) * rows)
        points = [Metric(f"m{rows}-{index}", step / 7, now, step) for step in steps for index in range(10)]
        client.log_batch(run, points, synchronous=True)
    return work

figures = {"search": median_seconds(search, 15)}
run = client.create_run(sys.argv[1]).info.run_id
print(json.dumps(figures | {"step": median_seconds(log(1), 300), "batch": median_seconds(log(100), 40)}))
"""


def _client_seconds(tracker: Tracker, python: str, experiment: str, **variables: str) -> dict[str, float]:
    wait_for_quiet()
    environment = tracker.site.env(MLFLOW_DISABLE_TELEMETRY="true", **variables)
    done = subprocess.run([python, "-c", _CLIENT, experiment], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@contextlib.contextmanager
def _replaying(tracker: Pooldeck) -> Iterator[str]:
    """Serve each route's first answer again and again. No server could make the client faster than this does."""
    answers: dict[str, bytes] = {}

    class Replay(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path not in answers:
                answers[self.path] = tracker.site.api.post(tracker.site.url + self.path, content=body).content
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(answers[self.path]), answers[self.path])
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Replay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def _import(tracker: Pooldeck, count: int) -> tuple[float, int]:
    """Return the command's seconds and its peak memory."""
    (folder := tracker.site.folder / f"logs-{count}").mkdir()
    with (folder / f"events.out.tfevents.{count}.host").open("wb") as file:
        for start in range(0, count // 10, 1000):
            file.writelines(
                event_files.scalars(range(start, start + 1000), f"train/metric_{index}") for index in range(10)
            )
    before, began = tracker.stored_points(), time.perf_counter()
    process = subprocess.Popen([*POOLDECK, "import", str(folder)], env=tracker.site.env(), stdout=subprocess.DEVNULL)
    usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - began
    assert tracker.stored_points() - before == count
    return seconds, usage.ru_maxrss


def measure() -> Iterator[Result]:
    with running(Mlflow) as peer:
        peer.load_runs(RUNS)
        theirs = _client_seconds(peer, peer.python, "0", MLFLOW_TRACKING_URI=peer.url)
    with running(Pooldeck) as tracker:
        tracker.load_runs(RUNS)
        with _replaying(tracker) as replay_url:
            ours, alone = (
                _client_seconds(
                    tracker,
                    peer.python,
                    "1",
                    MLFLOW_TRACKING_URI=f"{url}/mlflow/default",
                    MLFLOW_TRACKING_TOKEN=tracker.site.token,
                )
                for url in (tracker.site.url, replay_url)
            )
        for key, what, target in (
            ("batch", "1,000 points a call", 5),
            ("step", "10 points a call", 5),
            ("search", f"a search of {RUNS:,} runs", 3),
        ):
            detail = f"{1000 * ours[key]:.1f} ms, and {1000 * theirs[key]:.1f} ms on MLflow's server"
            detail += f"; the client alone takes {1000 * alone[key]:.1f} ms"
            yield Result(f"MLflow's client, {what}", theirs[key] / ours[key], "× as fast", target, detail, True)
        (_, small_peak), (seconds, peak) = (_import(tracker, count) for count in (POINTS, 10 * POINTS))
        yield Result(
            "TensorBoard points imported",
            10 * POINTS / seconds,
            " a second",
            200_000,
            f"{10 * POINTS:,}, until all are stored",
            True,
        )
        yield Result("The import's memory at ten times the size", peak / small_peak, "×", 1.2, f"{peak / 1024:.0f} MB")
