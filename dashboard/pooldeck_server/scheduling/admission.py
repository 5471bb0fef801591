"""Which pool a request goes to, and the refusal of one that could never run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from uuid import UUID

from pooldeck.protocol import limits, tracking
from pooldeck_server.accounts.caller import Caller
from pooldeck_server.accounts.models import Project, Role
from pooldeck_server.accounts.selectors import project_named
from pooldeck_server.errors import Conflict, Forbidden, NotFound
from pooldeck_server.pools import selectors as pools
from pooldeck_server.pools.models import DefaultPool, Pool
from pooldeck_server.runs import actions, capacity
from pooldeck_server.runs.models import Run
from pooldeck_server.scheduling.policy import Need
from pooldeck_server.storage import selectors as storage


@dataclass(frozen=True)
class CommandRequest:
    command: list[str]
    id: UUID | None = None
    flow: str = ""
    project: str = Project.DEFAULT_NAME
    pool: str = ""
    gpus: int = 0
    cpus: float | None = None
    memory_bytes: int = 0
    code_sha256: str = ""
    git: tracking.Git | None = None


def project_to_run_in(caller: Caller, name: str) -> Project:
    project = project_named(caller, name)
    caller.require_role(project, Role.MEMBER)
    return project


def choose_pool(caller: Caller, project: Project, name: str, rank: Callable[[Pool], tuple[bool, ...]]) -> Pool:
    """The one named, else the project's, else the permitted one that ranks highest."""
    default = DefaultPool.objects.filter(project=project).values_list("pool__name", flat=True).first()
    if name or default:
        pool = pools.pool_named(name or default or "")
        if not pool.admits(caller.user):
            why = ", whose nodes do not isolate tasks" if pool.shares_account else ""
            raise Forbidden(f"You may not submit to pool {pool.name}{why}. An admin can open it on the pool's page.")
        return pool
    permitted = [pool for pool in pools.pools() if pool.admits(caller.user)]
    if not permitted:
        raise NotFound("There is no pool that you may submit to. An admin adds or opens one under Compute > Pools.")
    return max(permitted, key=rank)


def submit_command(caller: Caller, request: CommandRequest, rerun_of: Run | None = None) -> Run:
    project = project_to_run_in(caller, request.project)
    # A GPU already limits how many such jobs share a node.
    cpus = (0 if request.gpus else 1) if request.cpus is None else request.cpus
    need = Need(request.gpus, round(cpus * 1000), request.memory_bytes)
    pool = choose_pool(caller, project, request.pool, lambda pool: _rank(pool, need))
    _refuse_if_too_large(pool, need)
    task = actions.NewTask("main", request.command, need.gpus, need.millicpus, need.memory_bytes)
    new_run = actions.NewRun(
        project,
        pool,
        request.flow or flow_name(request.command),
        Run.Kind.COMMAND,
        [task],
        id=request.id,
        command=request.command,
        code=storage.code(project, request.code_sha256) if request.code_sha256 else None,
        git=request.git,
        request={"gpus": request.gpus, "cpus": cpus, "memory_bytes": request.memory_bytes},
        rerun_of=rerun_of,
    )
    return actions.queue_run(caller, new_run)


def flow_name(command: list[str]) -> str:
    """`python train.py --lr 1` and `torchrun train.py` are both runs of "train"."""
    scripts = [word for word in command if word.endswith((".py", ".sh")) and len(word.split()) == 1]
    modules = command[2:3] if command[1:2] == ["-m"] else []
    name = modules[0] if modules else PurePath(scripts[0]).stem if scripts else PurePath(command[0]).name
    return "".join(filter(str.isprintable, name))[: limits.TITLE_CHARS] or "command"


def _could_ever_hold(pool: Pool, need: Need) -> bool:
    return any(need.fits(shape.gpus, shape.cpus * 1000, shape.memory_bytes) for shape in pool.shapes.all())


def _rank(pool: Pool, need: Need) -> tuple[bool, ...]:
    online = [use.capacity for use in capacity.of_nodes(pool.nodes.all()) if use.node.is_online]
    return (
        _could_ever_hold(pool, need),
        # Real GPUs for a GPU job, even if that means waiting; and none wasted on a CPU job.
        bool(need.gpus) and pool.has_gpus,
        any(need.fits(node.free.gpus, node.free.millicpus, node.free.memory_bytes) for node in online),
        bool(online),
        bool(pool.shapes.all()),
        not pool.has_gpus,
    )


def _refuse_if_too_large(pool: Pool, need: Need) -> None:
    """A pool that has never had a node may yet get any, so it refuses nothing."""
    shapes = pool.shapes.all()
    if not shapes or _could_ever_hold(pool, need):
        return
    largest = max(shapes, key=lambda shape: (shape.gpus if need.gpus else 0, shape.cpus, shape.memory_bytes))
    problem = "has no GPUs" if need.gpus and not largest.gpus else f"has no node with {need}; its largest has {largest}"
    raise Conflict(f"Pool {pool.name} {problem}. Ask for less, or see `pooldeck pools` for another.", "never_fits")
