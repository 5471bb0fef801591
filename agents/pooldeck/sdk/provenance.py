"""Collects what it takes to run a script again: its command, code and packages, but no environment variables."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from pooldeck.client import systems
from pooldeck.delivery import slurm_jobs
from pooldeck.protocol import credentials, limits
from pooldeck.protocol.tracking import Git, Provenance
from pooldeck.sdk import secrets

GIT_SECONDS = 5
_FILE_START = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_INSTALLED = re.compile(r"([^-]+)-([^-]+)(?:-py.*)?\.(?:dist|egg)-info")


def script_path() -> Path | None:
    """Return the script's path, or None in a notebook, at a prompt and with `python -c`."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(file).absolute() if file and not file.startswith("<") and not is_notebook() else None


def is_notebook() -> bool:
    return "ipykernel.zmqshell" in sys.modules


def default_flow() -> str:
    if is_notebook():
        return Path(os.environ.get("JPY_SESSION_NAME") or "notebook").stem
    script = script_path()
    return "script" if script is None else script.parent.name if script.stem == "__main__" else script.stem


def command() -> list[str]:
    arguments = getattr(sys, "orig_argv", [sys.executable, *sys.argv])[1:]
    return [] if is_notebook() else secrets.masker.command([Path(sys.executable).name, *arguments])


def gather(with_git: bool) -> Provenance:
    script = script_path()
    # For a script that is installed or is outside any repository, use the repository of the working folder.
    folders = [script.parent, Path.cwd()] if script and "site-packages" not in script.parts else [Path.cwd()]
    return Provenance(
        command=command(),
        work_dir=str(Path.cwd()),
        host=systems.host_name(),
        platform=systems.description(),
        python=sys.version.split()[0],
        git=next(filter(None, map(git, dict.fromkeys(folders))), None) if with_git else None,
        packages=packages(),
        slurm_job=job.name if (job := slurm_jobs.current()) else "",
    )


def packages() -> dict[str, str]:
    """List installed packages from their folders' names, which is a hundred times faster than reading metadata."""
    found: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for match in filter(None, (_INSTALLED.fullmatch(entry.name) for entry in os.scandir(folder or "."))):
                found.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(found.items()))


def git(folder: Path) -> Git | None:
    head = run_git(folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
    if not head:
        return None
    commit, branch = head.decode(errors="replace").split()[:2]
    remote = (run_git(folder, "config", "--get", "remote.origin.url") or b"").decode(errors="replace").strip()
    options = ("--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")
    diff = run_git(folder, "diff", *options, "--submodule=diff", "--ignore-submodules=untracked", "HEAD", "--", ":/")
    diff = diff and b"".join(part for part in _FILE_START.split(diff) if _is_no_credential(part))
    is_cut = diff is None or len(diff) > limits.DIFF_BYTES
    # Cut at the end of a line, so that half a secret cannot escape masking.
    kept = (diff or b"")[: limits.DIFF_BYTES]
    text = kept[: kept.rfind(b"\n") + 1].decode(errors="replace")
    return Git(
        commit, "" if branch == "HEAD" else branch, re.sub(r"(?<=://)[^/]*@", "", remote), secrets.masked(text), is_cut
    )


def _is_no_credential(diff_of_file: bytes) -> bool:
    """Filter a file's diff by name. Git's own exclusions do not apply inside submodules."""
    first_line = diff_of_file.partition(b"\n")[0].decode(errors="replace").replace('"', "")
    return not any(map(credentials.has_credentials_name, re.split(r" [ab]/", first_line)[1:]))


def is_tracked(path: Path) -> bool:
    return bool(run_git(path.parent, "--literal-pathspecs", "ls-files", "--", path.name))


def run_git(folder: Path, *arguments: str, seconds: float = GIT_SECONDS) -> bytes | None:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
