"""The supervisor's main loop. It starts the task, records it, and leaves none of its processes behind."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import math
import os
import selectors
import signal
import subprocess
import time
from collections import deque
from typing import IO, Callable

from pooldeck.delivery.outbox import OUTBOX_VARIABLE, task_outbox
from pooldeck.monitoring import outcome, processes, sampler
from pooldeck.node.supervisor import (
    accounts,
    containers,
    entrance,
    gpu_check,
    local_projects,
    other_trackers,
    task_cgroup,
)
from pooldeck.node.supervisor.collector import Collector
from pooldeck.node.supervisor.deadlines import Deadlines
from pooldeck.node.supervisor.event_files import EventFiles
from pooldeck.node.supervisor.folder import CANCEL_SIGNAL, AttemptFolder
from pooldeck.node.supervisor.launch import Launch
from pooldeck.node.supervisor.output_folder import OutputFolder
from pooldeck.node.supervisor.recorder import Recorder
from pooldeck.node.supervisor.task_cgroup import TaskCgroup
from pooldeck.node.supervisor.task_output import TaskOutput, masker_for
from pooldeck.node.supervisor.terminator import Terminator
from pooldeck.protocol.batch import Ended, Started
from pooldeck.protocol.jobs import NO_GPU_FACT
from pooldeck.protocol.messages import ATTEMPT_VARIABLE

# How long the processes that a finished task left behind get between SIGTERM and SIGKILL.
LEFTOVER_SECONDS = 3.0
SWEEP_SECONDS = 0.1


class Supervisor:
    def __init__(self, folder: AttemptFolder, launch: Launch) -> None:
        self._folder = folder
        self._launch = launch
        # The supervisor sends the task's files itself, and an agent gives it none of Pooldeck's variables.
        os.environ.update({name: value for name, value in launch.env.items() if name == "POOLDECK_CERTIFICATE"})
        self._selector = selectors.DefaultSelector()
        self._recorder = Recorder(folder)
        self._collector = Collector(launch, self._recorder)
        self._masker = masker = masker_for(launch.command, launch.env, launch.secrets)
        self._log = TaskOutput(masker, self._collector.folder, self._record_lines, self._recorder.set_open_line)
        self._samples: deque[tuple[int, sampler.Readings]] = deque(maxlen=1000)
        # A container engine may take a while to report the exit, so its history is longer.
        self._oom_kills = deque([outcome.oom_kills()], maxlen=120 if launch.container else 10)
        self._terminator = Terminator(in_container=launch.container is not None)
        self._kill_at = math.inf
        self._stop_signals: set[int] = set()
        self._stop_reason = ""
        self._cgroup = TaskCgroup(launch.cgroup) if launch.cgroup else None
        # This is an end reason and its message, for a failure that the task's exit might not show.
        self._fault: tuple[str, str] | None = None
        self._deadlines = Deadlines(folder, launch)
        self._output = OutputFolder(launch.gang, launch.account) if launch.gang and launch.gang.output_path else None
        self._exit: tuple[int, float] | None = None
        self._wake_reader, self._wake_writer = os.pipe()

    def run(self) -> None:
        self._listen_for_signals()
        self._folder.write_pid()
        ended = self._run_task()
        if self._cgroup:
            task_cgroup.remove(self._cgroup.folders)
        self._log.finish()
        ended = self._collector.finish(ended, lambda: bool(self._stop_signals))
        if self._output:
            self._output.close()
        self._recorder.end(ended)

    def _listen_for_signals(self) -> None:
        os.set_blocking(self._wake_writer, False)
        signal.set_wakeup_fd(self._wake_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, CANCEL_SIGNAL):
            signal.signal(number, lambda received, _: self._stop_signals.add(received))
        # An agent started with `&` or nohup ignores these signals, and the task would inherit that.
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, lambda *_: None)
        self._selector.register(self._wake_reader, selectors.EVENT_READ, self._on_wake)

    def _run_task(self) -> Ended:
        launch = self._launch
        processes.adopt_orphans()
        processes.raise_limits()
        output = self._output.open() if self._output else {}
        if launch.gang and launch.gang.needs_output and output.get("output_error"):
            return Ended("start_failed", message=output["output_error"])
        if self._deadlines.passed(0):
            return Ended("lease_expired")
        work_dir = accounts.first_open_folder(launch.start_in, launch.account) or launch.work_dir
        for path in launch.environment_locks:
            _lock_shared(path)
        enter = functools.partial(_enter, launch, work_dir)
        if refusal := self._add_projects() or self._confine() or self._check_gpus(enter):
            return refusal
        launch = other_trackers.with_variables(launch, self._collector.folder)
        env = {**launch.env, "PWD": work_dir, OUTBOX_VARIABLE: str(self._collector.folder)}
        env.update(entrance.tracing_variables(launch))
        listener = entrance.listen(env[ATTEMPT_VARIABLE]) if ATTEMPT_VARIABLE in env else None
        try:
            launcher = subprocess.Popen(
                launch.command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=enter,
            )
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            return outcome.not_started([self._log.masked(launch.command[0])], error)
        account, port = launch.account.name if launch.account else "", launch.gang.master_port if launch.gang else 0
        self._recorder.start(Started(time.time(), work_dir, account, port, **output))
        self._collector.start()
        for stream, pipe in (("stdout", launcher.stdout), ("stderr", launcher.stderr)):
            assert pipe is not None
            self._selector.register(pipe, selectors.EVENT_READ, functools.partial(self._on_output, stream, pipe))
        tree = processes.ProcessTree(launcher.pid)
        if launch.container:
            containers.follow(launch.container, launch.env, tree)
        gpu_sources = sampler.gpu_sources(lambda: launch.gpus) if launch.gpus else []
        sampler.start([sampler.process_readings(tree), *gpu_sources], self._on_sample)

        if listener:
            admit = functools.partial(entrance.admit, listener, dataclasses.replace(launch, env=env), work_dir, tree)
            self._selector.register(listener, selectors.EVENT_READ, admit)
        event_files = EventFiles(launch, self._collector.folder, self._masker)
        self._follow(launcher.pid, tree, event_files)
        if listener:
            self._selector.unregister(listener)
            listener.close()
        if launch.container:
            containers.remove(launch.container, launch.env)
        event_files.finish(self._collector.collect)
        self._drain()
        return self._describe_exit()

    def _add_projects(self) -> Ended | None:
        launch = self._launch
        try:
            if launch.projects:
                with accounts.acting_as(launch.account):
                    local_projects.copy_into(launch.work_dir, launch.projects)
        except OSError as error:
            return Ended("start_failed", message=f"Its built project could not be copied ({error}). Submit it again.")
        return None

    def _confine(self) -> Ended | None:
        if self._cgroup:
            self._folder.write_cgroups(self._cgroup.folders)
            try:
                self._cgroup.create()
            except OSError as error:
                return Ended("start_failed", message=f"Its cgroup could not be made ({error}). Restart the agent.")
        return None

    def _check_gpus(self, enter: Callable[[], None]) -> Ended | None:
        gpus, env = self._launch.required_gpus, self._launch.env
        if not (problem := gpus and gpu_check.problem(gpus, env, enter, lambda: bool(self._stop_signals))):
            return None
        return Ended(self._signalled_reason) if self._stop_signals else Ended(outcome.NO_GPU, message=problem)

    @property
    def _signalled_reason(self) -> str:
        return "cancelled" if CANCEL_SIGNAL in self._stop_signals else "node_stopped"

    def _look_for_fault(self) -> None:
        """Note what must end the whole task. A shell or a process pool would carry on, or hang, without one process."""
        if self._fault or self._stop_reason:
            return
        if reported := self._collector.facts.get(NO_GPU_FACT):
            self._fault = outcome.NO_GPU, self._log.masked(str(reported))[:1000]
        elif self._cgroup and (message := self._cgroup.out_of_memory()):
            self._fault = "out_of_memory", message

    def _describe_exit(self) -> Ended:
        assert self._exit is not None
        self._look_for_fault()
        # Without a cgroup, only the machine's own count shows that the kernel has killed something.
        is_counted = self._cgroup and self._cgroup.counts_kills
        ended = outcome.describe(
            *self._exit,
            stopped_for=self._stop_reason,
            memory_ran_out=not is_counted and outcome.oom_kills() > self._oom_kills[0],
            stderr=self._log.stderr_tail,
            reported_failure=self._log.masked(str(self._collector.facts.get("failure") or "")),
        )
        return dataclasses.replace(ended, reason=self._fault[0], message=self._fault[1]) if self._fault else ended

    def _follow(self, launcher_pid: int, tree: processes.ProcessTree, event_files: EventFiles) -> None:
        next_sweep = math.inf
        while True:
            self._reap(launcher_pid)
            now = time.monotonic()
            if self._kill_at == math.inf and (seconds := self._seconds_to_exit()) is not None:
                self._kill_at, next_sweep = now + seconds, now
                if self._stop_reason:
                    task_outbox.mark(self._collector.folder, task_outbox.STOPPED)
            if now >= next_sweep:
                if not self._sweep(tree) and self._exit:
                    return
                next_sweep = now + SWEEP_SECONDS
            if now >= self._recorder.flush_due:
                self._recorder.flush()
            if now >= self._collector.due:
                event_files.write_some()
                self._collector.collect()
            self._serve(min(next_sweep, self._recorder.flush_due, self._collector.due) - now)

    def _seconds_to_exit(self) -> float | None:
        """Return how long the task's processes have left before SIGKILL, or None if the task may keep running."""
        if self._exit:
            if self._launch.handover_folder and self._has_shared_sigterm(self._exit[0]):
                self._stop_reason = "node_stopped"
            return LEFTOVER_SECONDS
        if self._fault:
            return LEFTOVER_SECONDS
        if passed := self._deadlines.passed(self._recorder.elapsed_seconds):
            self._stop_reason, late_seconds = passed
            return self._launch.grace_seconds - late_seconds
        if self._stop_signals:
            self._stop_reason = self._signalled_reason
            return self._launch.grace_seconds
        return None

    def _has_shared_sigterm(self, status: int) -> bool:
        """Return whether SIGTERM came for this process too. Slurm sends it to all of a job's processes, one by one."""
        if signal.SIGTERM not in self._stop_signals:
            time.sleep(5 * SWEEP_SECONDS if status else SWEEP_SECONDS)
        return signal.SIGTERM in self._stop_signals

    def _serve(self, timeout_seconds: float) -> bool:
        ready = self._selector.select(timeout_seconds)
        for key, _ in ready:
            key.data()
        return any(key.fd != self._wake_reader for key, _ in ready)

    def _reap(self, launcher_pid: int) -> None:
        with contextlib.suppress(ChildProcessError):
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid == launcher_pid:
                    self._exit = (status, self._recorder.elapsed_seconds)

    def _sweep(self, tree: processes.ProcessTree) -> bool:
        """Signal the task's remaining processes, and return whether there are any."""
        members = tree.members()
        if time.monotonic() >= self._kill_at:
            processes.send(members, signal.SIGKILL)
        else:
            self._terminator.signal(members, tree.launcher_pid)
        return bool(members)

    def _drain(self) -> None:
        # The wait is bounded, in case a process outside the task has one of its pipes open.
        deadline = time.monotonic() + LEFTOVER_SECONDS
        while self._serve(0) and time.monotonic() < deadline:
            pass
        while self._collector.collect():
            pass
        self._log.finish()

    def _on_output(self, stream: str, pipe: IO[bytes]) -> None:
        data = os.read(pipe.fileno(), 64 * 1024)
        if not data:
            self._selector.unregister(pipe)
            return
        self._log.write(stream, data)

    def _record_lines(self, stream: str, lines: list[str]) -> None:
        self._recorder.add_lines(stream, lines)
        if self._output:
            self._output.write(lines)

    def _on_sample(self, tick: int, readings: sampler.Readings) -> None:
        """Queue a sample for the main loop. This is called from a sampler's thread."""
        self._samples.append((tick, readings))
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b".")

    def _on_wake(self) -> None:
        os.read(self._wake_reader, 4096)
        while self._samples:
            self._recorder.add_readings(*self._samples.popleft())
            # Keep a short history, since only an out-of-memory kill in the last seconds can be this task's.
            self._oom_kills.append(outcome.oom_kills())
        self._look_for_fault()


def _lock_shared(path: str) -> None:
    """Take a shared lock on a file for the rest of this process's life."""
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), fcntl.LOCK_SH | fcntl.LOCK_NB)


def _enter(launch: Launch, work_dir: str) -> None:
    entrance.join_task(launch, work_dir)
    if launch.has_lease:
        # If the supervisor died, nothing would enforce the task's lease.
        processes.end_with_parent()
