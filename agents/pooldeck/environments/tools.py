"""Runs uv and Pooldeck's workers as separate processes, because a solver may use up all memory."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from pooldeck.environments import credentials
from pooldeck.environments.settings import current as current_settings
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import Index

MAX_EXPLANATION_LINES = 40
WORKER = [sys.executable, "-P", "-m", "pooldeck.environments"]


class Unsolvable(PooldeckError):
    """The packages conflict, or one is missing. The message has several lines."""


class BuildFailed(PooldeckError):
    """A package could not be built from source. The first line of the message has the build's own error."""

    def __init__(self, subject: str, output: str) -> None:
        self.subject = subject
        named = re.match(r"([\w.-]+)(?:==| @ |$)", subject)
        self.package = str(canonicalize_name(named[1])) if named else ""
        missing = re.findall(r"ModuleNotFoundError: No module named '(\w+)", output)
        self.missing_module = missing[-1] if missing else ""
        own = re.split(r"^\s*hint:", output, flags=re.MULTILINE)[0]
        of_compiler = re.findall(r"\S+: (?:fatal )?error: .*", own.partition("[std")[2])
        of_python = re.findall(r"^\s*((?:[\w.]*(?:Error|Exception)|error): .*)", own, re.MULTILINE)
        cause = [*of_compiler[:1], *of_python[::-1], own.strip().splitlines()[-1].strip()][0]
        name = subject.partition(" @ ")[0] if named else "The project"
        super().__init__(f"{name} could not be built: {cause[:500].rstrip('.')}.\n{shortened(output)}")


def uv_version() -> str:
    return importlib.metadata.version("uv")


def known_logins() -> list[str]:
    """Return this machine's own URLs of indexes and channels, which may contain logins."""
    own = current_settings()
    return [*(index.url for index in own.indexes), own.channel]


def exit_error(what: str, code: int) -> PooldeckError:
    if code in (-9, 128 + 9):
        return PooldeckError(
            f"{what} was killed (signal 9), which is how the kernel ends a process when memory runs out. Free some "
            "memory, or pin more versions, which makes the work smaller."
        )
    return PooldeckError(f"{what} ended with {f'signal {-code}' if code < 0 else f'code {code}'}. Try it again.")


def as_json(value: Any) -> str:
    return json.dumps(value, default=lambda one: str(one) if isinstance(one, Path) else dataclasses.asdict(one))


def parse_answer(what: str, output: str | bytes, code: int) -> Any:
    """Return the result in a worker's output, or raise the error that the worker reported."""
    if code or not output:
        raise exit_error(what, code)
    answer = json.loads(output)
    if "error" in answer:
        raise (Unsolvable if answer["is_unsolvable"] else PooldeckError)(credentials.scrub(answer["error"]))
    return answer["result"]


def run_worker(what: str, verb: str, request: dict[str, Any], env: dict[str, str], locks: Sequence[int] = ()) -> Any:
    done = subprocess.run(
        [*WORKER, verb], input=as_json(request), stdout=subprocess.PIPE, text=True, env=env, pass_fds=locks, check=False
    )
    return parse_answer(what, done.stdout, done.returncode)


def follow_worker(
    verb: str,
    request: dict[str, Any],
    env: dict[str, str],
    on_line: Callable[[str], None],
    is_wanted: Callable[[], bool],
) -> Any:
    """Run a worker that builds, and pass on its log. Stop it and raise PooldeckError once it is no longer wanted."""
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as answer:
        given.write(as_json(request).encode())
        given.seek(0)
        files: dict[str, Any] = {"stdin": given, "stdout": answer, "stderr": subprocess.PIPE, "errors": "replace"}
        process = subprocess.Popen([*WORKER, verb], env=env, cwd="/", start_new_session=True, **files)

        def read() -> None:
            assert process.stderr
            with process.stderr:
                for line in process.stderr:
                    on_line(credentials.scrub(line.rstrip("\n")))

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        while process.poll() is None:
            if not is_wanted():
                os.killpg(process.pid, signal.SIGTERM)
                process.wait()
                raise PooldeckError("The build was stopped, since its job no longer waits.")
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
        reader.join(1)
        answer.seek(0)
        return parse_answer("The build of the environment", answer.read(), process.returncode)


@contextlib.contextmanager
def scratch_space(cache: Path, texts: Sequence[str]) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield a private folder and the variables for a tool. Logins in `texts` go in a netrc file, hidden from `ps`."""
    with tempfile.TemporaryDirectory(prefix="pooldeck-") as folder:
        env = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "CONDA_PREFIX")}
        env |= {"UV_CACHE_DIR": str(cache / "uv"), "UV_PYTHON_DOWNLOADS": "never", "GIT_TERMINAL_PROMPT": "0"}
        env |= {"NO_COLOR": "1", "UV_NO_PROGRESS": "1", "UV_NO_WRAP": "1"}
        env["NO_PROXY"] = env["no_proxy"] = ",".join(
            filter(None, [env.get("NO_PROXY") or env.get("no_proxy"), "127.0.0.1"])
        )
        if logins := credentials.logins(texts):
            own = Path(env.get("NETRC") or Path.home() / ".netrc")
            netrc = Path(folder, "netrc")
            netrc.write_text(credentials.as_netrc(logins) + (own.read_text() if own.is_file() else ""))
            env["NETRC"] = str(netrc)
        yield Path(folder), env


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)


def write_uv_project(
    folder: Path,
    indexes: Sequence[Index],
    pinned: Sequence[tuple[str, str, str]] = (),
    settings: dict[str, Any] | None = None,
) -> None:
    """Write a pyproject.toml for uv. Earlier indexes win. Each item of `pinned` is (requirement, name, index)."""
    default = next((one for one in indexes if one.role == "default"), None)
    sources = {url for _, _, url in pinned}
    listed = [one for one in indexes if one.role in ("extra", "explicit") or one is default or one.url in sources]
    names = {one.url: f"index-{number}" for number, one in enumerate(listed)}
    tables = [
        {"name": names[one.url], "url": one.url, "default": one is default, "explicit": one.role == "explicit"}
        | ({"format": "flat"} if one.is_flat else {})
        # PyTorch's index answers 403 for a package that it lacks.
        | ({"ignore-error-codes": [403]} if one.url.startswith("http://127.0.0.1:") else {})
        for one in {one.url: one for one in listed}.values()
    ]
    uv = {
        **(settings or {}),
        "index": tables,
        "find-links": [one.url for one in indexes if one.role == "links"],
        "sources": {name: {"index": names[url]} for _, name, url in pinned},
    }
    project = {"name": "declared", "version": "0", "dependencies": [text for text, _, _ in pinned]}
    (folder / "pyproject.toml").write_text(f"project = {toml(project)}\ntool = {toml({'uv': uv})}\n")


def write_pylock(folder: Path, packages: list[dict[str, Any]]) -> None:
    (folder / "pylock.toml").write_text(f'lock-version = "1.0"\ncreated-by = "pooldeck"\npackages = {toml(packages)}\n')


def uv(
    what: str,
    arguments: Sequence[Any],
    folder: Path,
    env: dict[str, str],
    locks: Sequence[int] = (),
    echo: bool = False,
) -> None:
    from uv import find_uv_bin

    command = [find_uv_bin(), "--system-certs", *map(str, arguments)]
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    lines = []
    with subprocess.Popen(
        command, cwd=folder, env=env, pass_fds=locks, text=True, errors="replace", **options
    ) as process:
        try:
            for line in process.stderr or ():
                lines.append(credentials.scrub(line.rstrip()))
                if echo:
                    print(lines[-1], file=sys.stderr, flush=True)
        except BaseException:
            process.kill()
            raise
    if process.returncode < 0:
        raise exit_error(what, process.returncode)
    if process.returncode:
        first = next((number for number, line in enumerate(lines) if re.match(r"\s*(error|×)", line)), 0)
        text = "\n".join(lines[first:]).removeprefix("error: ")
        if failed := re.search(r"Failed to (?:download and )?build `([^`]+)`", text):
            raise BuildFailed(failed[1], text)
        raise Unsolvable(text) if "No solution found" in text else PooldeckError(f"{what} failed. {shortened(text)}")


def shortened(text: str) -> str:
    lines = [line[:500].rstrip() for line in text.splitlines() if line.strip()]
    half = MAX_EXPLANATION_LINES // 2
    return "\n".join(lines if len(lines) <= MAX_EXPLANATION_LINES else [*lines[:half], "…", *lines[-half:]])
