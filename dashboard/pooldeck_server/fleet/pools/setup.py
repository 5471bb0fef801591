"""Creates and deletes pools, and changes their back-end settings and declared node shapes."""

from collections.abc import Mapping
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import ProtectedError
from django.utils import timezone

from pooldeck.protocol.names import clean_name, one_line
from pooldeck_server.core import live, locks
from pooldeck_server.core.errors import Conflict, Forbidden
from pooldeck_server.fleet.pools import backends
from pooldeck_server.fleet.pools.actions import record_change, record_event, require_manager, set_price, update_pool
from pooldeck_server.fleet.pools.models import LoginAgent, NodeShape, Pool
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.team.audit import recording as audit

MAX_SHAPES = 200
MAX_OWN_POOLS = 20


def draft(caller: Caller, name: str, backend: str = backends.AGENTS.name, settings: Mapping[str, Any] = {}) -> Pool:
    """Return a new pool that is checked but not saved."""
    if (kind := backends.by_name()[backend]).agent_option:
        _require_room_for_own_pool(caller, clean_name(name, "pool"), backend)
        terms = {"owner": caller.user, "access": Pool.Access.OWNER, "shares_account": True}
    else:
        caller.require_admin()
        terms = {"access": Pool.Access.ADMINS, "shares_account": True} if kind.shares_account else {}
    pool = Pool(name=clean_name(name, "pool"), backend=backend, **terms)
    pool.kind.require_library()
    pool.settings = pool.kind.settings_form.changed(pool.backend_settings, settings)
    return pool


def _require_room_for_own_pool(caller: Caller, name: str, backend: str) -> None:
    caller.require_whole_account()
    if not (caller.is_admin or caller.user.memberships.exclude(role=Role.VIEWER).exists()):
        raise Forbidden("Adding a pool of your own needs the member role in a project. Ask one of its admins.")
    # `pooldeck up` and the Estimator find some pools by these names.
    if name in {Pool.LOCAL_NAME, *backends.by_name()} - {backend}:
        raise Conflict(f"The name {name} is kept for a pool that everyone shares. Choose another.")
    if caller.user.own_pools.count() >= MAX_OWN_POOLS:
        raise Conflict(f"A user owns up to {MAX_OWN_POOLS} pools. Use one of yours, or delete one.")


def require_same_place(agent: LoginAgent, place: str) -> None:
    """Refuse an agent that would not find the pool's jobs, and would so fail them."""
    if agent.place not in ("", place) and agent.pool.jobs.exclude(engine_job=None).exists():
        raise Conflict(
            f"Pool {agent.pool.name} has jobs from the agent of {agent.place}, and this is {place}. "
            "Start the agent there, cancel those jobs, or name another pool."
        )


@transaction.atomic
def create_pool(caller: Caller, name: str, **kind: Any) -> Pool:
    pool = draft(caller, name, **kind)
    try:
        pool.save()
    except IntegrityError:
        raise Conflict(f"There is already a pool {pool.name}. Choose another name.") from None
    if pool.owner:
        LoginAgent.objects.create(pool=pool)
    record_change(caller, pool, "created the pool.")
    if pool.kind.shares_account:
        record_event(pool.pk, "Its tasks share one account, so only admins may submit until one opens the pool.")
    return pool


@transaction.atomic
def change_pool(caller: Caller, pool: Pool, settings: Mapping[str, Any] = {}, **general: Any) -> None:
    """Change a pool. `settings` are those of its back end, and `general` those that every pool has."""
    locks.hold(Pool, [pool.pk])
    if "price" in general:
        set_price(caller, pool, general.pop("price"), timezone.now().date())
    update_pool(caller, pool, **general)
    if not settings:
        return
    former = pool.backend_settings
    pool.settings = pool.kind.settings_form.changed(former, settings)
    names = [name for name, value in pool.settings.items() if value != former[name]]
    jobs, instances = pool.jobs.exclude(engine_job=None), pool.nodes.filter(is_instance=True, removed_at=None)
    if (location := pool.kind.settings_form.LOCATION) in names and (jobs.exists() or instances.exists()):
        raise Conflict(f"The pool would lose sight of what it has in its {location}. Wait until that is empty.")
    if names:
        pool.save(update_fields=["settings"])
        # The values are left out, since every user can read a pool's events.
        record_change(caller, pool, f"changed the settings {', '.join(sorted(names))}.")


@transaction.atomic
def delete_pool(caller: Caller, pool: Pool) -> None:
    if not caller.is_admin:
        require_manager(caller, pool)
    locks.hold(Pool, [pool.pk])
    if pool.nodes.filter(removed_at=None).exists() or Pool.objects.get(pk=pool.pk).report.get("instances"):
        raise Conflict(f"Pool {pool.name} still has nodes. Remove them first.")
    try:
        pool.nodes.all().delete()
        pool.delete()
    except ProtectedError:
        raise Conflict(f"Runs have used pool {pool.name}, so it stays. Close it to users instead.") from None
    audit.record(caller, audit.Kind.POOL, f"Deleted pool {pool.name}.")
    live.changed(live.POOLS)


@transaction.atomic
def declare_shape(caller: Caller, pool: Pool, gpu_model: str = "", **size: Any) -> NodeShape:
    """Declare a shape that an autoscaler could add, so that jobs can wait for nodes the pool has not had yet."""
    require_manager(caller, pool)
    locks.hold(Pool, [pool.pk])
    if pool.shapes.count() >= MAX_SHAPES:
        raise Conflict(f"A pool has up to {MAX_SHAPES} node shapes. Forget one first.")
    model = (one_line(gpu_model) or "GPU") if size.get("gpus") else ""
    shape = pool.shapes.create(
        origin=NodeShape.Origin.DECLARED, gpu_model=model, **{"platform": "linux-x86_64", **size}
    )
    record_change(caller, pool, f"declared the node shape {shape}.")
    return shape
