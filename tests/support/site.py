"""Runs a real server and real agents as processes, each started through the CLI."""

import contextlib
import csv
import io
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import httpx
import psutil

from pooldeck.node.supervisor import task_cgroup
from pooldeck.node.supervisor.folder import AttemptFolder

FINAL_STATES = ("completed", "failed", "cancelled")
OWN_PREFIXES = ("POOLDECK_", "DJANGO_", "METAFLOW_", "XDG_CACHE_HOME")
POOLDECK = [sys.executable, "-P", "-m", "pooldeck"]
# Tests of an engine whose jobs are slow to start raise this, which stretches the limit of each wait.
PATIENCE = 1


def wait_until(condition, seconds=40, pause=0.05):
    """Return the condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds * PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(pause)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Site:
    def __init__(self, folder, **settings):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        # Tasks get this folder as their home directory.
        self.user_home = self.folder / "user"
        self.user_home.mkdir(parents=True, exist_ok=True)
        self.settings = settings
        self.port = 0
        self.verify = True
        self.server = None
        self.processes = []
        self.outputs = {}

    def env(self, **changes):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(OWN_PREFIXES)}
        # These settings hide this machine's GPUs and keep its browser closed.
        own = {"POOLDECK_HOME": str(self.home), "CUDA_VISIBLE_DEVICES": "", "BROWSER": "true"}
        own |= {"POOLDECK_CONTAINER_ENGINE": "none", **self.settings}
        return {name: str(value) for name, value in (inherited | own | changes).items() if value is not None}

    def spawn(self, command, *, cwd=None, **env):
        path = self.folder / f"output-{len(self.processes)}.txt"
        with path.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                env=self.env(**env),
                cwd=cwd or self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.processes.append(process)
        self.outputs[process] = path
        return process

    def output(self, process):
        return self.outputs[process].read_text()

    def wait_for_output(self, process, text, seconds=60):
        wait_until(lambda: text in self.output(process) or process.poll() is not None, seconds, pause=0.02)
        assert text in self.output(process), self.output(process)

    def start_server(self, *flags, agent=False):
        flags = [*flags, "--no-browser", *([] if agent else ["--no-agent"])]
        return self.attach(self.spawn([*POOLDECK, "up", "--port", self.port, *flags], HOME=self.user_home))

    def attach(self, server):
        self.server = server
        self.wait_for_output(server, "Pooldeck is running")
        saved = json.loads((self.home / "server" / "sign-in.json").read_text())
        self.url, self.token = saved["url"], saved["token"]
        self.port = httpx.URL(self.url).port
        self.api = self.client(self.token)
        return self

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        limits = httpx.Limits(keepalive_expiry=2)
        return httpx.Client(
            base_url=f"{self.url}/api/v1/",
            headers=headers,
            limits=limits,
            timeout=60,
            trust_env=False,
            verify=self.verify,
        )

    def browser(self):
        """Return an HTTP client for pages, signed in as the admin."""
        client = httpx.Client(base_url=self.url, follow_redirects=True, timeout=60, trust_env=False, verify=self.verify)
        client.get(self.post("sign-in-links/")["url"]).raise_for_status()
        return client

    def start_agent(self, *flags, pool="lab", name="node-1", launcher=(), **env):
        command = [*launcher, *POOLDECK, "agent", "--pool", pool, "--name", name, *flags]
        agent = self.spawn(command, **{"HOME": self.user_home, **env})
        self.wait_for_output(agent, "is online")
        return agent

    def kill(self, process):
        process.kill()
        process.wait()

    def cli(self, *arguments, cwd=None, stdin="", **env):
        command = [*POOLDECK, *map(str, arguments)]
        options = {"capture_output": True, "text": True, "timeout": 120 * PATIENCE}
        return subprocess.run(command, env=self.env(**env), cwd=cwd or self.folder, input=stdin, **options)

    def get(self, path, **query):
        return self._json(self.api.get(path, params=query))

    def post(self, path, **content):
        return self._json(self.api.post(path, json=content))

    @staticmethod
    def _json(response):
        assert response.is_success, response.text
        return response.json()

    def add_user(self, username, **roles):
        """Return a one-time link that signs the new user in."""
        self.post("users/", username=username)
        for project, role in roles.items():
            self.api.put(f"projects/{project}/members/{username}/", json={"role": role}).raise_for_status()
        return self.post("sign-in-links/", username=username)["url"]

    def submit(self, script, **request):
        return self.post("jobs/", command=["python", "-c", textwrap.dedent(script)], **request)["id"]

    def start_script(self, source, *arguments, cwd=None, launcher=(), **env):
        """Start a script outside any pool. It has `pooldeck` imported, and is signed in to this site."""
        path = Path(cwd or self.folder, f"script_{len(self.processes)}.py")
        path.write_text(f"import pooldeck\n{textwrap.dedent(source)}")
        return self.spawn([sys.executable, *launcher, path, *arguments], cwd=cwd, **env)

    def run_script(self, source, *arguments, code=0, **options):
        """Run a script and return its output, which may contain a traceback if the script is meant to fail."""
        script = self.start_script(source, *arguments, **options)
        script.wait(120)
        output = self.outputs.pop(script).read_text() if code else self.output(script)
        assert script.returncode == code, output
        return output

    def newest_run(self):
        return self.run(self.get("runs/", page_size=1)["results"][0]["id"])

    def values(self, run_id, name, **query):
        """Return every point of a metric as a pair of step and value."""
        text = self.api.get(f"runs/{run_id}/points/", params={"name": name, **query}).raise_for_status().text
        return [(int(row["step"]), float(row["value"])) for row in csv.DictReader(io.StringIO(text))]

    def outboxes(self):
        return sorted(self.home.glob("outbox/*/"))

    def sender_pids(self):
        """Return this site's sender processes, whose commands name an outbox in the site's folder."""
        commands = ((one.pid, " ".join(one.info["cmdline"] or [])) for one in psutil.process_iter(["cmdline"]))
        return [pid for pid, command in commands if "sender_process" in command and f"{self.folder}/" in command]

    def run(self, run_id):
        return self.get(f"runs/{run_id}/")

    def attempt(self, run_id):
        return self.run(run_id)["tasks"][0]["attempts"][-1]

    def node(self, name="node-1"):
        return next(node for node in self.get("nodes/")["results"] if node["name"] == name)

    def wait_for(self, run_id, state, seconds=60):
        def reached():
            run = self.run(run_id)
            assert run["state"] == state or run["state"] not in FINAL_STATES, (run["cause"], self.lines(run_id)[-20:])
            return run if run["state"] == state else None

        return wait_until(reached, seconds)

    def lines(self, run_id):
        texts, page = [], {"cursor": 0, "more": True}
        while page["more"]:
            page = self.get(f"runs/{run_id}/logs/", after=page["cursor"])
            texts += [line["text"] for line in page["results"]]
        return texts

    def wait_for_line(self, run_id, prefix):
        """Wait for a log line that starts with the prefix, and return the rest of that line."""
        found = wait_until(lambda: [line for line in self.lines(run_id) if line.startswith(prefix)])
        return found[0].removeprefix(prefix).strip()

    def supervisor_pids(self):
        pids = [path.read_text() for path in self.folder.glob("**/private/attempts/*/pid")]
        return [int(pid) for pid in pids if pid]

    def close(self):
        """End all that this site started, supervisors and their tasks included."""
        doomed = [process.pid for process in self.processes if process.poll() is None]
        for pid in [*doomed, *self.supervisor_pids(), *self.sender_pids()]:
            with contextlib.suppress(psutil.Error):
                top = psutil.Process(pid)
                if pid in doomed or str(self.folder) in " ".join(top.cmdline()):
                    for process in (*top.children(recursive=True), top):
                        with contextlib.suppress(psutil.Error):
                            process.send_signal(signal.SIGKILL)
        for process in self.processes:
            process.wait()
        for listing in self.folder.glob("**/private/attempts/*/cgroups"):
            task_cgroup.remove(AttemptFolder(listing.parent).read_cgroups())
