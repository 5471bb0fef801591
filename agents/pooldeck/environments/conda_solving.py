"""Locks conda packages with rattler. This module runs in a worker process."""

import asyncio
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import rattler
from rattler import exceptions

from pooldeck.environments import credentials, targets, tools, torch_builds
from pooldeck.environments.settings import CHANNEL_VARIABLE, FALLBACK_VARIABLE, Settings
from pooldeck.environments.specs import conda_name, conda_pin, pypi_name
from pooldeck.environments.torch_builds import dotted, version_numbers
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import CONDA, Declaration, Package, Target

# After a failed solve, this many pins are examined. Each costs a few more solves.
MAX_PINS_TRIED = 8
_DEFAULTS = ("defaults", "main", "anaconda", "pkgs/main")
_TORCH_PACKAGES = re.compile(r"pytorch(-cpu|-gpu|-cuda|-mutex)?|libtorch|torchvision|torchaudio|cpuonly")
_DETAILS = ("build_number", "subdir", "noarch", "depends", "python_site_packages_path")

Records = list[rattler.RepoDataRecord]


@dataclass(frozen=True)
class Solution:
    packages: list[Package]
    # PEP 508 requirements for the pins that the channels lack.
    from_pypi: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def solve(declared: Declaration, target: Target, settings: Settings, cache: Path) -> Solution:
    return asyncio.run(_Solver(declared, target, settings, cache).solution())


class _Solver:
    def __init__(self, declared: Declaration, target: Target, settings: Settings, cache: Path) -> None:
        self._declared, self._target, self._settings = declared, target, settings
        self._gateway = rattler.Gateway(cache / "repodata", client=rattler.Client.authenticated_client())
        self._notices: list[str] = []
        self._channels = self._channel_names()
        self._pip_has_torch = "torch" in map(pypi_name, declared.pypi)

    def _channel_names(self) -> list[str]:
        default = self._settings.channel
        prefixes = [spec.partition("::")[0].strip() for spec in self._declared.conda if "::" in spec]
        named = [name for name in self._declared.channels if name != "nodefaults"]
        if any(name.lower() in _DEFAULTS for name in [*named, *prefixes]) and default.lower() not in _DEFAULTS:
            self._notices.append(f"The channel `defaults` is read as {default}. {CHANNEL_VARIABLE} names another.")
        # The default channel comes last, as in conda.
        last = [] if named and "nodefaults" in self._declared.channels else [default]
        return list(dict.fromkeys(map(self._renamed, [*named, *last, *prefixes])))

    def _renamed(self, channel: str) -> str:
        return self._settings.channel if channel.lower() in _DEFAULTS else channel

    def _channel(self, name: str) -> rattler.Channel:
        alias = self._settings.channel_alias
        return rattler.Channel(name, rattler.ChannelConfig(f"{alias.rstrip('/')}/") if alias else None)

    def _spec(self, text: str) -> rattler.MatchSpec:
        channel, colons, rest = text.rpartition("::")
        prefix = f"{self._channel(self._renamed(channel.strip())).base_url.rstrip('/')}::" if colons else ""
        return rattler.MatchSpec(prefix + rest, strict=False)

    async def solution(self) -> Solution:
        specs = self._specs(self._declared.conda)
        try:
            return self._solution(specs, await self._solve(specs), [])
        except exceptions.SolverError as error:
            explanation = str(error)
        pins = [spec for spec in specs if re.search(r"[=<>\s]", spec)]
        pins = sorted(pins, key=lambda spec: conda_name(spec) not in ("python", "pytorch"))[:MAX_PINS_TRIED]
        missing = await self._missing_pins(specs, [spec for spec in pins if conda_name(spec) != "python"])
        # PyTorch publishes its own packages on PyPI. Any other name may belong to a stranger there.
        is_torch = all(conda_name(pin) in ("pytorch", *torch_builds.FAMILY) for pin in missing)
        if missing and (self._settings.takes_from_pypi or (is_torch and all(map(_is_plain_pin, missing)))):
            return await self._with_pypi(specs, missing)
        raise tools.Unsolvable(await self._advice(explanation, specs, pins, missing))

    def _specs(self, specs: list[str]) -> list[str]:
        replaced = [spec for spec in specs if self._pip_has_torch and _TORCH_PACKAGES.fullmatch(conda_name(spec))]
        if replaced:
            self._notices.append(f"PyPI's torch takes the place of conda's {', '.join(replaced)}.")
        kept = [spec for spec in specs if spec not in replaced]
        return kept if "python" in map(conda_name, kept) else [*kept, "python"]

    async def _solve(self, specs: list[str]) -> Records:
        virtual = [
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
            for name, version in targets.virtual_packages(self._target).items()
        ]
        while True:
            try:
                return await rattler.solve(
                    list(map(self._channel, self._channels)),
                    list(map(self._spec, specs)),
                    self._gateway,
                    [targets.conda_subdir(self._target), "noarch"],  # type: ignore[list-item]
                    virtual_packages=virtual,
                    channel_priority=rattler.ChannelPriority.Flexible,
                    add_pip_as_python_dependency=True,
                )
            except (exceptions.GatewayError, exceptions.InvalidChannelError) as error:
                self._skip_last_channel(credentials.scrub(str(error)))

    def _skip_last_channel(self, error: str) -> None:
        """Skip an unreadable last channel if it comes after the default one, where it could only fill gaps."""
        name = credentials.scrub(self._channels[-1])
        if self._settings.channel not in self._channels[:-1] or name.rstrip("/") not in error:
            raise PooldeckError(f"A conda channel cannot be read: {error.rstrip('.')}. Check its name and the network.")
        self._channels.pop()
        self._notices.append(f"The channel {name} does not answer, so it is left out.")

    async def _try_solve(self, specs: list[str]) -> Records | None:
        try:
            return await self._solve(specs)
        except exceptions.SolverError:
            return None

    async def _missing_pins(self, specs: list[str], pins: list[str]) -> list[str]:
        """Return a minimal set of pins that the channels cannot provide, and without which the rest solves."""
        if await self._try_solve(rest := [spec for spec in specs if spec not in pins]) is None:
            return []
        for pin in reversed(pins):
            rest += [pin] if await self._try_solve([*rest, pin]) is not None else []
        missing = [pin for pin in pins if pin not in rest]
        # A pin that solves alone is a conflict, not a missing package. Taking it from PyPI would hide that.
        python = [spec for spec in specs if conda_name(spec) == "python"]
        return [] if any([await self._try_solve([*python, pin]) for pin in missing]) else missing

    async def _with_pypi(self, specs: list[str], missing: list[str]) -> Solution:
        if "pytorch" in map(conda_name, missing):
            self._pip_has_torch = True
            missing += [one for one in specs if conda_name(one) in torch_builds.FAMILY and one not in missing]
        rest = self._specs([spec for spec in specs if spec not in missing])
        moved = list(map(_as_requirement, missing))
        self._notices.append(
            f"The channels have no build of {', '.join(missing)}, so PyPI's {', '.join(moved)} is taken."
        )
        return self._solution(rest, await self._solve(rest), moved)

    async def _advice(self, explanation: str, specs: list[str], pins: list[str], missing: list[str]) -> str:
        channels = credentials.scrub(", ".join(self._channels))
        body = tools.shortened(explanation.replace("Cannot solve the request because of: ", ""))
        lines = [f"These packages cannot be installed together from {channels} on {targets.describe(self._target)}:"]
        lines += [f"  {line}" for line in body.splitlines()]
        nearest = [(pin, found) for pin in pins for found in await self._nearest(specs, pin)]
        lines += ["The nearest pins that solve:"] * bool(nearest)
        lines += [f"  {found} in place of {pin}" for pin, found in nearest]
        if missing:
            moved = ", ".join(map(_as_requirement, missing))
            lines.append(f"Or keep the file as it is, and set {FALLBACK_VARIABLE}=1 to take {moved} from PyPI.")
        return "\n".join(lines)

    async def _nearest(self, specs: list[str], pin: str) -> list[str]:
        name, own = conda_name(pin), version_numbers(conda_pin(pin)[0])[:2]
        rest = [spec for spec in specs if spec != pin]
        if not own:
            groups = [[name]]
        else:
            later = [f"{name}={dotted((*own[:-1], own[-1] + step))}" for step in (1, 2)]
            groups = [[f"{name}={dotted(own)}"], [f"{name}<{dotted(own)}"], [*later, f"{name}>{dotted(own)}"]]
        found = []
        for group in groups:
            for spec in group:
                if records := await self._try_solve([*rest, spec]):
                    found += [f"{name}={one.version}" for one in records if one.name.normalized == name]
                    break
            if found and group is groups[0]:
                break
        return list(dict.fromkeys(found))

    def _solution(self, specs: list[str], records: Records, moved: list[str]) -> Solution:
        named = {record.name.normalized: record for record in records}
        # When torch comes from PyPI, the packages that only conda's torch needed are dropped too.
        needed = list(dict.fromkeys([*map(conda_name, specs), "pip"])) if self._pip_has_torch else list(named)
        for name in needed:
            for other in map(conda_name, named[name].depends if name in named else []):
                if other not in needed and not (self._pip_has_torch and _TORCH_PACKAGES.fullmatch(other)):
                    needed.append(other)
        # Take a dropped torchvision or torchaudio from PyPI, since a conda package may still need it.
        dropped = [name for name in torch_builds.FAMILY if name in named and name not in needed]
        declared = [name for name in map(conda_name, self._declared.conda) if name in torch_builds.FAMILY]
        have = set(map(pypi_name, [*self._declared.pypi, *moved]))
        more = [name for name in dict.fromkeys(dropped + declared) if self._pip_has_torch and name not in have]
        packages = [_package(named[name]) for name in sorted(needed) if name in named]
        return Solution(packages, moved + more, self._notices)


def _is_plain_pin(spec: str) -> bool:
    """Return whether a pin names no build. PyPI's wheel would not be the build that was asked for."""
    return not conda_pin(spec)[1]


def _as_requirement(spec: str) -> str:
    name, (version, _) = conda_name(spec), conda_pin(spec)
    is_exact = "==" in spec and "*" not in spec
    constraint = f"=={version}{'' if is_exact else '.*'}" if version else re.sub(r"^.*?(?=[<>!~]|$)", "", spec, count=1)
    return {"pytorch": "torch"}.get(name, name) + constraint


def _package(record: rattler.RepoDataRecord) -> Package:
    content = json.loads(record.to_json())
    details = {name: content[name] for name in _DETAILS if name in content}
    source = record.url.rsplit("/", 2)[0]
    identity = (content["name"], content["version"], CONDA, source, record.url, content.get("sha256", ""))
    return Package(*identity, content.get("size"), content["build"], details=details)
