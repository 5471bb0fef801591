"""Chooses the pool for a request, and refuses a request that could never run."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from uuid import UUID, uuid4

from django.db.models import Q

from pooldeck.cli.experiment_files.commands import launcher_mismatch
from pooldeck.protocol import limits, tracking
from pooldeck.protocol.environments import clean_image
from pooldeck.protocol.jobs import ARRAY_INDEX_VARIABLE, DEDICATED, MAX_TIME_SECONDS, PLACEMENT
from pooldeck.protocol.masking import Masker
from pooldeck.protocol.units import format_rough
from pooldeck_server.compute.jobs import fitting, sizing
from pooldeck_server.compute.scheduling import capacity, quotas
from pooldeck_server.compute.scheduling.policy.model import Need
from pooldeck_server.core.database import filter_in
from pooldeck_server.core.errors import Conflict, Forbidden, NotFound, Refused
from pooldeck_server.fleet.environments import compatibility
from pooldeck_server.fleet.environments import selectors as environments
from pooldeck_server.fleet.environments.actions import image_lock
from pooldeck_server.fleet.environments.models import ImageRole
from pooldeck_server.fleet.pools import selectors as pools
from pooldeck_server.fleet.pools.models import Pool
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.team.accounts.selectors import project_named
from pooldeck_server.tracking.runs import actions, queueing, selectors
from pooldeck_server.tracking.runs.models import Job, Run
from pooldeck_server.tracking.storage import selectors as storage

FOLDER_NAME_CHARS = 60
# These request fields are not stored with the run, since a rerun gets them elsewhere.
_NOT_SETTINGS = ("command", "id", "flow", "project", "pool", "code_sha256", "git", "after", "max_running", "resumes")


@dataclass(frozen=True)
class CommandRequest:
    """A request to run a command. With `start_in` it is an experiment, which runs from a folder on its nodes."""

    command: list[str]
    id: UUID | None = None
    flow: str = ""
    project: str = Project.DEFAULT_NAME
    pool: str = ""
    # This is the total over all nodes. None asks for whole nodes.
    gpus: int | None = 0
    nodes: int | None = None
    gpu_type: str = ""
    cpus: float | None = None
    memory_bytes: int = 0
    mode: str = DEDICATED
    priority: int = 0
    retries: int = 0
    time_seconds: int | None = None
    queue: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    output_path: str = ""
    start_in: str = ""
    warnings: Sequence[str] = ()
    code_sha256: str = ""
    git: tracking.Git | None = None
    lock: int | None = None
    image: str = ""
    # If this is set, the job bakes its lock into `image`, starting from this image.
    base_image: str = ""
    allow_incompatible: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    tags: Sequence[str] = ()
    array_index: int | None = None
    # These are the numbers or ids of the runs that must complete first.
    after: Sequence[str] = ()
    max_running: int | None = None
    # The new job continues in this one's output folder.
    resumes: Job | None = None
    is_notebook: bool = False

    @property
    def placement(self) -> dict[str, str]:
        return {name: value for name in PLACEMENT if (value := getattr(self, name))}

    @property
    def requested(self) -> sizing.ResourceRequest:
        # A GPU job reserves no CPU by default, since its GPUs already limit how many jobs share a node.
        cpus = (1 if self.gpus == 0 else 0) if self.cpus is None else self.cpus
        return sizing.ResourceRequest(self.gpus, self.nodes, self.gpu_type, round(cpus * 1000), self.memory_bytes)


@dataclass(frozen=True)
class Admitted:
    """Where and how a request runs. It also holds for requests that differ only in their command and flow."""

    pool: Pool
    need: Need
    is_sized: bool
    software: compatibility.Software
    warnings: Sequence[str]
    # This is the home folder on the pool's nodes, if they all have the same.
    home: str


def project_to_run_in(caller: Caller, name: str) -> Project:
    project = project_named(caller, name)
    caller.require_role(project, Role.MEMBER)
    return project


def choose_pool(caller: Caller, project: Project, name: str, rank: Callable[[Pool], tuple[int, ...]]) -> Pool:
    """Return the named pool, or else the project's default, or else the permitted pool that ranks highest."""
    name = name or pools.default_pool_of(project) or ""
    return permitted_pool(caller, project, name) if name else max(permitted_pools(caller, project), key=rank)


def permitted_pool(caller: Caller, project: Project, name: str) -> Pool:
    pool = pools.pool_named(name)
    if pool.owner and not pool.admits(caller.user):
        raise Forbidden(
            f"Pool {pool.name} runs jobs under the account of {pool.owner}, who has not shared it with you."
        )
    if pool.owner and not pool.admits(caller.user, project.pk):
        raise Forbidden(
            f"Pool {pool.name} would show the job's code and secrets to {pool.owner}, who is no member of project "
            f"{project.name}. Use another pool or project."
        )
    if not pool.admits(caller.user):
        why = ", whose nodes do not isolate tasks" if pool.shares_account else ""
        raise Forbidden(f"You may not submit to pool {pool.name}{why}. An admin can open it on the pool's page.")
    return pool


def permitted_pools(caller: Caller, project: Project) -> list[Pool]:
    """Return the pools that a job may get without naming one. Another user's pool must be the project's default."""
    offered = pools.pools().filter(Q(owner=None) | Q(owner=caller.user) | Q(name=pools.default_pool_of(project) or ""))
    permitted = [pool for pool in offered if pool.admits(caller.user, project.pk)]
    if not permitted:
        shared = [pool.name for pool in pools.bare_pools() if pool.admits(caller.user, project.pk)]
        if shared:
            raise NotFound(f"Another user's pool is never chosen for you. Name one, such as --pool {shared[0]}.")
        raise NotFound("There is no pool that you may submit to. An admin adds or opens one under Compute > Pools.")
    return permitted


def pool_for(caller: Caller, project: Project, request: CommandRequest, software: compatibility.Software) -> Pool:
    return choose_pool(caller, project, request.pool, lambda pool: suitability(pool, project, request, software))


def software_of(
    caller: Caller, project: Project, request: CommandRequest, is_baked: bool = False
) -> compatibility.Software:
    lock = environments.lock(caller, request.lock, project) if request.lock else None
    image = clean_image(request.image) if request.image else lock.environment.name if lock and lock.is_image else ""
    if image and (lock is None or lock.is_image):
        lock, is_baked = image_lock(caller, project, image), False
    elif image and lock and not lock.has_own_python:
        raise Refused("That lock needs the node's Python, which is not in the image. Use `submit --env FILE --image`.")
    role = ImageRole.TO_BAKE if request.base_image else ImageRole.BAKED if is_baked and image else ""
    return compatibility.Software(lock, image, role, request.base_image, request.allow_incompatible)


def submit_command(caller: Caller, request: CommandRequest, rerun_of: Run | None = None) -> Run:
    project = project_to_run_in(caller, request.project)
    new = new_run(admit_command(caller, project, request), request)
    return queueing.queue_run(caller, origin_of(caller, project, request, rerun_of), new)


def origin_of(
    caller: Caller, project: Project, request: CommandRequest, rerun_of: Run | None = None
) -> queueing.Origin:
    code = storage.code(project, request.code_sha256) if request.code_sha256 else None
    after = _numbers_of(caller, request.after)
    return queueing.Origin(project, code, request.git, rerun_of, after, request.max_running, request.id or uuid4())


def _numbers_of(caller: Caller, references: Sequence[str]) -> list[int]:
    """Find the runs that a job is to follow. One that has failed already is no error: it cancels the job."""
    numbers = [int(one) for one in references if one.isascii() and one.isdecimal() and len(one) < 16]
    visible = set(filter_in(Run.objects.filter(caller.sees("project_id")).values_list("pk", flat=True), "pk", numbers))
    known = set(map(str, visible))
    return sorted(visible | {selectors.bare_run(caller, one).pk for one in references if one not in known})


def admit_command(caller: Caller, project: Project, request: CommandRequest) -> Admitted:
    actions.require_priority(caller, project, request.priority)
    sizing.need_without_shapes(request.requested)
    software = software_of(caller, project, request)
    pool = pool_for(caller, project, request, software)
    need, warnings = admit(pool, project, request, software, "add --allow-incompatible")
    software = software.on(pool)
    if software.image_role == ImageRole.IGNORED:
        warnings.append(f"It runs on the hosts of pool {pool.name}: its image {software.image} is ignored.")
    homes = {node.home for node in pool.nodes.all()}
    is_sized = bool(pool.shapes.all()) or request.requested.is_exact
    return Admitted(pool, need, is_sized, software, warnings, homes.pop() if len(homes) == 1 else "")


def new_run(admitted: Admitted, request: CommandRequest) -> queueing.NewRun:
    """Describe the run for a request. This reads nothing from the database."""
    pool, need = admitted.pool, admitted.need
    run_id, flow = request.id or uuid4(), request.flow or flow_name(request.command)
    job = _job(request, admitted, f"{request.output_path or _default_output_path(pool, flow)}/{run_id}")
    admitted.software.assign(job)
    if earlier := request.resumes:
        job.resumes, job.has_output, job.last_nodes = True, earlier.has_output, earlier.last_nodes
        job.output_path, job.output_folder = earlier.output_path, earlier.output_folder
    mismatch = job.is_sized and launcher_mismatch(" ".join(request.command), need.nodes, need.gpus or None)
    return queueing.NewRun(
        pool,
        flow,
        Run.Kind.NOTEBOOK if request.is_notebook else Run.Kind.EXPERIMENT if request.start_in else Run.Kind.COMMAND,
        [queueing.NewJob("main", request.command, job)],
        id=run_id,
        command=[] if request.is_notebook else request.command,
        params={} if request.array_index is None else {"array_index": request.array_index},
        tags=request.tags,
        request={name: value for name, value in vars(request).items() if name not in _NOT_SETTINGS},
        warnings=[*request.warnings, *admitted.warnings, *([mismatch] if mismatch else [])],
    )


def admit(
    pool: Pool, project: Project, request: CommandRequest, software: compatibility.Software, override: str
) -> tuple[Need, list[str]]:
    """Return the job's resources and any warnings, or raise Conflict if the pool could never run it."""
    need, warnings = fitting.fit(pool, request.requested, software, override)
    if lack := _why_unsupported(pool, request, need, software):
        raise Conflict(lack, "unsupported")
    if pool.max_time_seconds and (request.time_seconds or 0) > pool.max_time_seconds:
        most = format_rough(pool.max_time_seconds)
        raise Conflict(f"Pool {pool.name} lets a job run for at most {most}. Ask for less time.", "never_fits")
    if limit := quotas.broken_limit(pool, project, request.mode, need.total_gpus):
        advice = f"Ask for less, or {limit.way_out}."
        raise Conflict(f"{limit.rule}, and this asks for {need.total_gpus}. {advice}", "never_fits")
    return need, warnings


def _why_unsupported(pool: Pool, request: CommandRequest, need: Need, software: compatibility.Software) -> str:
    if unknown := [name for name in request.placement if name not in pool.support.placement]:
        return f"Pool {pool.name} ({pool.kind.label}) lets no job choose its {unknown[0]}. Leave out --{unknown[0]}."
    if request.is_notebook and not pool.support.entry:
        return pool.why_closed
    if not pool.is_engine:
        return ""
    if software.image and not pool.support.images:
        return f"Pool {pool.name} runs no images. Declare the job's packages with `submit --env FILE`."
    if software.image_role == ImageRole.TO_BAKE:
        return f"Pool {pool.name} bakes no images. Use a pool of agents."
    if software.lock and not (software.lock.is_image or software.lock.has_own_python or pool.engine_python):
        return f"That lock needs a node's Python, and pool {pool.name} cannot know that. Use `submit --env FILE`."
    if need.gpu_type and not pool.support.gpu_types:
        anywhere = sizing.suitable_shapes(pool, dataclasses.replace(request.requested, gpu_type=""))
        if anywhere != sizing.suitable_shapes(pool, request.requested):
            return (
                f"In pool {pool.name}, {pool.kind.label} chooses the type of GPU. Use a queue that has only that type."
            )
    return pool.why_unsupported(request.mode, request.priority, need.nodes)


def _job(request: CommandRequest, admitted: Admitted, output_path: str) -> Job:
    need, home = admitted.need, admitted.home
    return Job(
        nodes=need.nodes,
        is_sized=admitted.is_sized,
        gpus=need.gpus,
        gpu_type=need.gpu_type,
        millicpus=need.millicpus,
        memory_bytes=need.memory_bytes,
        mode=request.mode,
        priority=request.priority,
        retries=request.retries,
        time_seconds=request.time_seconds,
        placement=request.placement,
        output_path=output_path,
        output_folder=home.rstrip("/") + output_path[1:] if home and output_path.startswith("~/") else output_path,
        needs_output=bool(request.output_path or request.start_in or admitted.pool.kind.has_shared_home),
        start_in=request.start_in,
        variables={
            **request.variables,
            **({} if request.array_index is None else {ARRAY_INDEX_VARIABLE: str(request.array_index)}),
        },
    )


def size_for(pool: Pool, job: Job) -> Need | None:
    """Divide a job that was queued before its pool had nodes. Return None if the pool still has too few."""
    requested = CommandRequest([], **(job.run.request or {})).requested
    return sizing.try_fit(pool, fitting.exclude_incompatible(pool, requested, compatibility.Software.of(job)))


def flow_name(command: list[str]) -> str:
    """Name the flow after its script: `python train.py --lr 1` and `torchrun train.py` are both runs of "train"."""
    command = Masker().command(command)
    scripts = [word for word in command if word.endswith((".py", ".sh")) and len(word.split()) == 1]
    modules = command[2:3] if command[1:2] == ["-m"] else []
    name = modules[0] if modules else PurePath(scripts[0]).stem if scripts else PurePath(command[0]).name
    return "".join(filter(str.isprintable, name))[: limits.TITLE_CHARS] or "command"


def _default_output_path(pool: Pool, name: str) -> str:
    """Return a path that a shell will not split, since commands use $OUTPUT_PATH without quotes."""
    folder = re.sub(r"[^\w.+-]+", "-", name).strip(".-")[:FOLDER_NAME_CHARS]
    return f"{pool.settings.get('output_folder', '').rstrip('/') or '~/outputs'}/{folder or 'run'}"


def suitability(
    pool: Pool, project: Project, request: CommandRequest, software: compatibility.Software
) -> tuple[int, ...]:
    """Return a key for ranking pools. Its first item is whether the request could ever run in this pool."""
    size = sizing.try_fit(pool, request.requested) if pool.shapes.all() else None
    need = size and sizing.try_fit(pool, fitting.exclude_incompatible(pool, request.requested, software))
    free = [use.capacity.free for use in capacity.of_nodes(pool.nodes.all()) if use.node.is_online]
    roomy = sum(one.covers(capacity.Amount(*need[:3])) for one in free) if need else 0
    wants_gpus = request.gpus != 0
    if wants_gpus and need and not pool.has_gpus and software.lock and not software.allows_incompatible:
        # Simulated GPUs suit any torch, so they must not hide that the job is incompatible with the real ones.
        need = None if any(one.has_gpus for one in pools.pools().filter(owner=None)) and not request.pool else need
    return (
        bool(
            need
            and not quotas.broken_limit(pool, project, request.mode, need.total_gpus)
            and not _why_unsupported(pool, request, need, software)
            and (request.time_seconds or 0) <= (pool.max_time_seconds or MAX_TIME_SECONDS)
        ),
        bool(need),
        bool(size),
        # A GPU job prefers real GPUs, even if it must wait. The last item keeps CPU jobs away from them.
        wants_gpus and pool.has_gpus,
        bool(need and (need.gpus or not wants_gpus)),
        bool(need and roomy >= need.nodes),
        bool(free),
        not pool.trouble,
        bool(pool.shapes.all()),
        # If every pool refuses the job, the largest one gives the most useful message.
        sum(shape.gpus * shape.most_nodes for shape in pool.shapes.all()) if wants_gpus and not need else 0,
        not pool.has_gpus,
    )
