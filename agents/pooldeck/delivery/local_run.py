"""A local run is one script attempt's outbox under POOLDECK_HOME, with what a later process needs to deliver it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shutil
import stat
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Iterator, Mapping, Optional

from pooldeck.client import config, shared_files, systems
from pooldeck.client.file_locks import NO_LOCKS, lock_for_process
from pooldeck.delivery.outbox import tally, task_outbox
from pooldeck.delivery.segments import Segments
from pooldeck.delivery.slurm_jobs import SlurmJob, Status
from pooldeck.protocol.batch import Ended
from pooldeck.protocol.records import Malformed, load, parse_object
from pooldeck.protocol.tracking import Opening

PULSE_SECONDS = 4.0
_PULSE, _ADDRESS = "pulse.", "address.json"
_FAULT_CHARS = 16_000
# A folder that is empty at this age is not about to get a run.
_EMPTY_SECONDS = 3600

_claims: weakref.WeakValueDictionary[Path, threading.Lock] = weakref.WeakValueDictionary()
_claims_lock = threading.Lock()


@dataclass(frozen=True)
class Address:
    opening: Opening
    # The server that was set up when the script started, if any. No token is stored.
    url: str
    origin_us: int
    # The Slurm job in which a user has started the script, if any.
    slurm_job: Optional[SlurmJob] = None  # noqa: UP045 (read at run time, on Python 3.8)
    # The processes that can see the script's lock. `create` sets it.
    lock_domain: str = ""
    # The script has chosen the run's id, so an earlier attempt may be waiting.
    may_resume: bool = False

    def is_fellow_rank(self, other: Address) -> bool:
        """Return whether both are ranks in the same start of a Slurm job, and so neither is the other's past."""
        is_other_rank = self.opening.rank != other.opening.rank
        return bool(self.slurm_job) and self.slurm_job == other.slurm_job and is_other_rank


def home() -> Path:
    """Return the folder for local runs. In a pool's task that is the task's outbox, so the node delivers leftovers."""
    return task_outbox.own_folder() or config.home()


def waiting(known: Mapping[Path, LocalRun] = {}, limit: int | None = None) -> list[LocalRun]:
    """List the local runs oldest first, so that a resumed run's attempts arrive in order. `known` ones cost nothing."""
    outbox, runs = home() / "outbox", []
    with contextlib.suppress(PermissionError):
        # Listings come first, since a network file system would remember for a minute that a name was missing.
        names = shared_files.list_names(outbox) if outbox.name in shared_files.list_names(outbox.parent) else []
        for folder in (outbox / name for name in sorted(names)[:limit]):
            with contextlib.suppress(OSError, ValueError):
                if folder in known or _ADDRESS in shared_files.list_names(folder):
                    runs.append(known.get(folder) or LocalRun(folder))
                elif time.time() - int(folder.name.partition("-")[0]) / 1e9 > _EMPTY_SECONDS:
                    # NFS and Windows keep a file while it is open, so a delivered run's folder may stay behind.
                    (shutil.rmtree if systems.IS_WINDOWS else Path.rmdir)(folder)
    return runs


def any_left_behind() -> bool:
    """Return whether any run waits without its script.

    A script with a run must not call this, since closing any descriptor of a file releases the process's lock on it.
    """
    with contextlib.suppress(OSError, Malformed):
        return not all(run.has_live_script() if run.is_of_this_host() else run.pulses() for run in waiting())
    return False


def is_kept_alive(opening: Opening) -> bool:
    """Return whether another process of this machine logs to that run, other than as a rank of the same launch."""
    for other in waiting():
        with contextlib.suppress(OSError, Malformed):
            first = other.address().opening
            is_fellow_rank = min(first.ranks, opening.ranks) > 1 and first.rank != opening.rank
            # A finished run may be this process's own, and testing its lock would release it.
            is_rival = first.run == opening.run and not (first.joins or is_fellow_rank) and other.is_of_this_host()
            if is_rival and not other.finished.exists() and other.has_live_script():
                return True
    return False


class LocalRun:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = folder.parent.parent
        # Python's faulthandler writes here after a segmentation fault or an abort.
        self.fault_log = folder / "fault.txt"
        # One byte, which the C library writes as the script exits.
        self.exit_status = folder / "exit-status"
        self.ends_by_status = folder / "last-words.json"
        # This file exists once the script has ended its run.
        self.finished = folder / "finished"
        self._address = folder / _ADDRESS
        self._accepted = folder / "accepted-by"
        self._known_address: Address | None = None

    @classmethod
    def create(cls, home: Path, address: Address) -> tuple[LocalRun, IO[bytes]]:
        """Create a run, and return it with the script's lock. While the lock is held, more records may come."""
        run = cls(home / "outbox" / f"{time.time_ns()}-{address.opening.attempt}")
        run.folder.mkdir(mode=0o700, parents=True)
        lock = run._lock("script", wait=True)
        assert lock is not None
        tally.create(run.folder)
        # This stands in for the sender's pulse until that has begun, and whenever the sender is being restarted.
        (run.folder / f"{_PULSE}start").touch()
        address = dataclasses.replace(address, lock_domain=shared_files.lock_domain(run.folder))
        draft = run.folder / "address.draft"
        draft.write_text(json.dumps(dataclasses.asdict(address)))
        draft.rename(run._address)
        return run, lock

    def exists(self) -> bool:
        return self._address.exists()

    def address(self) -> Address:
        self._known_address = self._known_address or load(Address, parse_object(self._address.read_bytes()))
        return self._known_address

    def is_of_this_host(self) -> bool:
        """Return whether this process can see the script's lock."""
        return self.address().lock_domain in ("", shared_files.lock_domain(self.folder.parent))

    @contextlib.contextmanager
    def pulsing(self) -> Iterator[None]:
        """Show other hosts that the script is alive. Leaving the block normally tells them that it has ended."""
        with shared_files.Pulse(self.folder, _PULSE + shared_files.new_id(), PULSE_SECONDS, is_late=True):
            yield
        for name in self.pulses():
            shared_files.discard(self.folder / name)

    def pulses(self) -> list[str]:
        return sorted(name for name in shared_files.list_names(self.folder) if name.startswith(_PULSE))

    def seconds_since_pulse(self) -> float:
        """Return the pulse's age, which is off by as much as the hosts' clocks differ."""
        with contextlib.suppress(OSError, ValueError):
            return time.time() - max((self.folder / name).stat().st_mtime for name in self.pulses())
        return 0.0

    def unended_job(self) -> SlurmJob | None:
        """Return the script's Slurm job, unless its sender has seen the script end."""
        with contextlib.suppress(OSError, Malformed):
            return self.address().slurm_job if self.pulses() else None
        return None

    def drop_cached_sizes(self) -> None:
        """Make this host read the files to their true ends. Setting a file's mode fetches its other attributes too."""
        if not self.is_of_this_host():
            for name in shared_files.list_names(self.folder):
                with contextlib.suppress(OSError):
                    if stat.S_ISREG((self.folder / name).lstat().st_mode):
                        (self.folder / name).chmod(0o600)

    def has_live_script(self) -> bool:
        """Test the script's lock. This means nothing unless the run is of this host."""
        lock = self._lock("script", wait=False)
        if lock:
            lock.close()
        return lock is None

    def claim(self, wait: bool) -> contextlib.ExitStack | None:
        """Take the sole right to deliver this run, until the result is closed."""
        with contextlib.ExitStack() as held:
            # The lock on the file keeps out only other processes, and a sender has a thread for each run.
            with _claims_lock:
                among_threads = _claims.setdefault(self.folder, threading.Lock())
            if not among_threads.acquire(blocking=wait):
                return None
            held.callback(among_threads.release)
            # Senders of release 0.1.0 take the lock by this name.
            if not (file := self._lock("courier", wait)):
                return None
            held.enter_context(file)
            return held.pop_all()

    def is_claimed_here(self) -> bool:
        """Return whether a thread of this process delivers the run, or waits to."""
        return self.folder in _claims

    def accepted_by(self) -> str:
        return self._accepted.read_text() if self._accepted.exists() else ""

    def mark_accepted(self, url: str) -> None:
        # A full disk must not stop the delivery that would free it.
        with contextlib.suppress(OSError):
            self._accepted.write_text(url)

    def write_ends(self, by_status: dict[str, Ended]) -> None:
        """Store how the run has ended for each exit status, for a script that does not know its own status."""
        self.ends_by_status.write_text(json.dumps({status: vars(ended) for status, ended in by_status.items()}))

    def end_by_status(self) -> Ended | None:
        """Return the end that matches the script's exit status, or None if it has not left one."""
        with contextlib.suppress(OSError, Malformed, IndexError):
            status, ends = self.exit_status.read_bytes()[0], parse_object(self.ends_by_status.read_bytes())
            if str(status) in ends:
                return load(Ended, ends[str(status)])
            message = f"Exited with code {status}."
            return Ended("exited", load(Ended, ends["0"]).elapsed_seconds, status, message=message)
        return None

    def abrupt_end(
        self, elapsed_seconds: float | None = None, memory_ran_out: bool = False, status: Status | None = None
    ) -> Ended:
        """Describe the end of a script that died without reporting one. `status` is that of its Slurm job."""
        if elapsed_seconds is None:
            segments = Segments(self.folder)
            paths = [self._address, *map(segments.path, segments.numbers())]
            elapsed_seconds = max(0.001, max(path.stat().st_mtime for path in paths) - paths[0].stat().st_mtime)
        if task_outbox.read_mark(self.home, task_outbox.STOPPED):
            return Ended("cancelled", elapsed_seconds)
        fault = self.fault_log.read_text(errors="replace")[:_FAULT_CHARS] if self.fault_log.exists() else ""
        if fault:
            return Ended("signalled", elapsed_seconds, message=f"{fault.splitlines()[0]}.", stderr_tail=fault)
        if memory_ran_out:
            message = "The script was killed just as the machine ran out of memory. Use less, or a larger machine."
            return Ended("out_of_memory", elapsed_seconds, message=message)
        message = "The script ended without finishing its run: it was killed, or its machine went down."
        if status and (job := self.address().slurm_job):
            if ended := status.end_of(job, elapsed_seconds):
                return ended
            if status.is_over:
                message = f"The script was killed before it had finished its run, and Slurm job {job.name} is over."
        return Ended("vanished", elapsed_seconds, message=message)

    def remove(self) -> None:
        self._address.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _lock(self, name: str, wait: bool) -> IO[bytes] | None:
        file = (self.folder / f"{name}.lock").open("ab")
        try:
            lock_for_process(file, wait)
        except (BlockingIOError, PermissionError):
            file.close()
            return None
        except OSError as error:
            # Without locks, every other process counts as another host, and goes by the pulse.
            if error.errno not in NO_LOCKS:
                file.close()
                raise
        return file
