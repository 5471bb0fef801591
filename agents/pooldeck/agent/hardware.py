"""What the node has, and how it is doing."""

import asyncio
import dataclasses
import os
import platform
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import TypeVar

import psutil

from pooldeck import __version__, protocol
from pooldeck.agent import containers
from pooldeck.agent.options import AgentOptions
from pooldeck.errors import PooldeckError
from pooldeck.gpus import nvml, visible
from pooldeck.protocol import limits
from pooldeck.protocol.messages import GpuInfo, GpuReading, Hello, Status
from pooldeck.supervisor.folder import lease_clock

SIMULATED_MEMORY_BYTES = 24 * limits.GIB
RESURVEY_SECONDS = 30
DRIVER_PATIENCE_SECONDS = 0.5

T = TypeVar("T")
GpuSample = tuple[dict[str, GpuReading], dict[str, str]]


class Hardware:
    def __init__(self, options: AgentOptions) -> None:
        self._options = options
        self.python_version = _python_version(options.python)
        self.engine, self.builder = containers.find_tools(options.container_engine)
        self._sampling: Future[GpuSample] | None = None
        self._occupied: dict[str, str] = {}
        self.survey = nvml.Survey()
        self._devices: list[nvml.Device] = []
        self._surveyed_at = 0.0
        self._error_for_new_processes = ""
        if not options.simulated_gpus:
            self._survey()
        psutil.cpu_percent()  # The first call only starts the interval.

    def hello(self, interfaces: Sequence[str] = ()) -> Hello:
        libc, libc_version = platform.libc_ver()
        return Hello(
            protocol=protocol.VERSION,
            agent_version=__version__,
            hostname=socket.gethostname(),
            os=_operating_system(),
            platform=f"{sys.platform}-{platform.machine()}",
            cpus=usable_cpus(),
            memory_bytes=psutil.virtual_memory().total,
            glibc=libc_version if libc == "glibc" else "",
            python=self.python_version,
            driver=self.survey.driver,
            cuda=self.survey.cuda,
            gpus=self._simulated_gpus() or [device.info for device in self._devices],
            gpu_error=self.survey.error or self._error_for_new_processes,
            isolated=self._options.isolate,
            address=self._options.address,
            interfaces=list(interfaces),
            home="" if self._options.isolate else str(Path.home()),
            container_engine=self.engine,
            image_builder=self.builder,
        )

    async def status(self) -> Status:
        """A driver that hangs costs the GPU readings, never the heartbeat."""
        readings: dict[str, GpuReading] = {}
        if not self._options.simulated_gpus:
            if self._sampling is None or self._sampling.done():
                self._sampling = _in_thread(self._sample)
            done, _ = await asyncio.wait([asyncio.wrap_future(self._sampling)], timeout=DRIVER_PATIENCE_SECONDS)
            if done:
                readings, self._occupied = done.pop().result()
        memory = psutil.virtual_memory()
        used_bytes = memory.total - memory.available
        return Status(time.time(), psutil.cpu_percent(), used_bytes, readings, self._occupied, lease_clock())

    async def watch_driver(self) -> None:
        """After an update, this process still has the old library, which works; tasks get the new one."""
        while True:
            await asyncio.sleep(RESURVEY_SECONDS)
            if self.survey.driver:
                self._error_for_new_processes = await asyncio.wrap_future(_in_thread(_probe_driver))

    def task_variables(self, gpu_uuids: list[str]) -> dict[str, str]:
        if not self._options.simulated_gpus and not set(gpu_uuids) <= {d.info.uuid for d in self._devices}:
            raise PooldeckError("A GPU given to this task has left the node. Check nvidia-smi there.")
        return visible.for_task(self.survey, gpu_uuids)

    def _survey(self) -> None:
        self.survey, self._surveyed_at = nvml.survey(), time.monotonic()
        self._devices = visible.restrict(self.survey.devices, os.environ.get("CUDA_VISIBLE_DEVICES"))

    def _sample(self) -> GpuSample:
        readings = {device.info.uuid: nvml.read(device) for device in self._devices}
        # At boot, the agent may be up before the driver is.
        unwell = self.survey.error or not self.survey.driver or GpuReading() in readings.values()
        if unwell and time.monotonic() - self._surveyed_at > RESURVEY_SECONDS:
            nvml.release()
            self._survey()
            return self._sample()
        occupied = {d.info.uuid: nvml.occupation(d, readings[d.info.uuid]) for d in self._devices}
        if self._options.ignore_outside_use:
            return readings, {}
        return readings, {gpu: holder for gpu, holder in occupied.items() if holder}

    def _simulated_gpus(self) -> list[GpuInfo]:
        slot = GpuInfo("", 0, "Simulated GPU", SIMULATED_MEMORY_BYTES, simulated=True)
        node = f"{self._options.pool}/{self._options.name}"
        return [
            dataclasses.replace(slot, uuid=f"SIM-{uuid.uuid5(uuid.NAMESPACE_OID, f'{node}/{index}')}", index=index)
            for index in range(self._options.simulated_gpus)
        ]


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _probe_driver() -> str:
    command = [sys.executable, "-P", "-m", "pooldeck.gpus"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout.strip()


def _in_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, a daemon stuck in the driver does not keep the agent from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    Thread(target=run, daemon=True).start()
    return future


def _operating_system() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return platform.platform(terse=True)


def _python_version(python: str) -> str:
    if python == sys.executable:
        return platform.python_version()
    try:
        command = [python, "-c", "import platform; print(platform.python_version())"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        raise PooldeckError(f"--python {python} does not run. Give the path of a Python interpreter.") from None
