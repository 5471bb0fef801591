import re
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.db import transaction

from pooldeck.protocol.environments import clean_image, is_image, registry_of
from pooldeck.protocol.names import clean_name, one_line
from pooldeck_server.core import live, locks
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import Conflict, Forbidden, Refused
from pooldeck_server.fleet.pools.models import DefaultPool, Node, Pool, PoolEvent
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role, User
from pooldeck_server.team.audit import recording as audit

_SETTING_PHRASES = {
    "grace_seconds": "the grace period to {} s",
    "lease_seconds": "the lease to {} s",
    "period_seconds": "the period to {} s",
    "cycle_seconds": "a cycle job's time to {} s",
    "cycle_share_percent": "cycle jobs' share to {}%",
    "dedicated_gpus": "the GPUs for dedicated jobs to {}",
    "user_gpus": "the GPUs for each user to {}",
    "max_time_seconds": "the seconds for which a job may run to {}",
    "check_hours": "the hours between checks of a GPU to {}",
    "check_seconds": "the length of a GPU's check to {} s",
    "stop_idle_minutes": "the minutes for which a job may leave its GPUs idle to {}",
}
_CORDON_VERBS = {Node.Cordon.CORDONED.value: "cordoned", Node.Cordon.DRAINING.value: "began to drain", "": "reopened"}
_SWITCH_PHRASES = {"runs_images_on_host": "running image tasks on the host", "cordons_slow_gpus": "cordoning slow GPUs"}


def record_event(
    pool_id: int,
    message: str,
    *,
    node: Node | None = None,
    warning: bool = False,
    is_scaling: bool = False,
    key: str = "",
) -> None:
    level = PoolEvent.Level.WARNING if warning else PoolEvent.Level.INFO
    PoolEvent.objects.create(pool_id=pool_id, node=node, message=message, level=level, is_scaling=is_scaling, key=key)
    live.changed(live.POOLS)


def record_change(caller: Caller, pool: Pool, what: str, node: Node | None = None) -> None:
    """Note what a user did, both among the pool's events and in the audit log."""
    record_event(pool.pk, f"{caller.user} {what}", node=node)
    audit.record(caller, audit.Kind.POOL, f"In pool {pool.name}, {what}")


def require_manager(caller: Caller, pool: Pool) -> None:
    """A pool's settings can run commands under its owner's account, so not even an admin may change them."""
    if pool.owner is None:
        caller.require_admin()
    elif caller.task or caller.limit or caller.user != pool.owner:
        raise Forbidden(f"Pool {pool.name} runs jobs under the account of {pool.owner}, who alone may do that.")


@transaction.atomic
def ensure_pool(caller: Caller, name: str) -> Pool:
    caller.require_admin()
    pool, created = Pool.objects.get_or_create(name=clean_name(name, "pool"))
    if created:
        record_change(caller, pool, "created the pool.")
    return pool


def _set_baking(caller: Caller, pool: Pool, registry: str | None, base_image: str | None) -> None:
    registry = pool.registry if registry is None else re.sub("^https?://", "", registry.strip()).rstrip("/")
    if registry and not (is_image(f"{registry}/name") and registry_of(f"{registry}/name") and len(registry) <= 200):
        raise Refused("A registry is a host and perhaps a path, such as registry.example.com/team, without a login.")
    base_image = pool.base_image if base_image is None else clean_image(base_image or Pool.BASE_IMAGE)
    if (registry, base_image) != (pool.registry, pool.base_image):
        pool.registry, pool.base_image = registry, base_image
        record_event(
            pool.pk, f"{caller.user} set the registry to {registry or 'none'}, and the base image to {base_image}."
        )


@transaction.atomic
def update_pool(
    caller: Caller,
    pool: Pool,
    *,
    access: str | None = None,
    registry: str | None = None,
    base_image: str | None = None,
    submitters: Iterable[User] | None = None,
    quotas: Mapping[Project, int | None] | None = None,
    **plain: Any,
) -> None:
    """Change settings. `plain` has the switches and numbers. A quota of None is lifted, and others are kept."""
    require_manager(caller, pool)
    locks.hold(Pool, [pool.pk])
    pool.refresh_from_db()
    if access and access != pool.access:
        if access not in pool.access_choices:
            raise Refused(f"The access of pool {pool.name} is one of: {', '.join(pool.access_choices)}.")
        pool.access = access
        label = pool.access_label if pool.owner else pool.access_label.lower()
        record_change(caller, pool, f"set who may submit: {label}.")
    _set_baking(caller, pool, registry, base_image)
    changes = {name: value for name, value in plain.items() if value != getattr(pool, name)}
    for name, value in changes.items():
        setattr(pool, name, value)
        record_change(caller, pool, f"{_describe_change(name, value)}.")
    if 100 * pool.cycle_seconds > pool.cycle_share_percent * pool.period_seconds:
        raise Refused(
            f"A cycle job of {pool.cycle_seconds} s would not fit into {pool.cycle_share_percent}% of a period of "
            f"{pool.period_seconds} s. Shorten the job's time, or raise the share or the period."
        )
    if submitters is not None:
        if (chosen := set(submitters)) != set(pool.submitters.all()):
            audit.record(
                caller, audit.Kind.POOL, f"In pool {pool.name}, chose the users {', '.join(sorted(map(str, chosen)))}."
            )
        pool.submitters.set(chosen)
    former = dict(pool.quotas.values_list("project_id", "gpus"))
    for project, gpus in (quotas or {}).items():
        if gpus != former.get(project.pk):
            _set_quota(caller, pool, project, gpus)
    pool.save()
    live.changed(live.POOLS)


def _describe_change(name: str, value: Any) -> str:
    if name in _SWITCH_PHRASES:
        return f"turned {'on' if value else 'off'} {_SWITCH_PHRASES[name]}"
    return f"set {_SETTING_PHRASES[name].format('no limit' if value is None else value)}"


def set_price(caller: Caller, pool: Pool, per_gpu_hour: Decimal | None, today: date) -> None:
    require_manager(caller, pool)
    latest = pool.prices.last()
    if per_gpu_hour != (latest.per_gpu_hour if latest else None):
        pool.prices.update_or_create(set_on=today, defaults={"per_gpu_hour": per_gpu_hour})
        price = "none" if per_gpu_hour is None else f"{per_gpu_hour.normalize():f} {settings.CURRENCY}"
        record_change(caller, pool, f"set the price of a GPU-hour to {price}.")


def _set_quota(caller: Caller, pool: Pool, project: Project, gpus: int | None) -> None:
    pool.quotas.filter(project=project).delete()
    if gpus is not None:
        pool.quotas.create(project=project, gpus=gpus)
    # The project is not named, since users who may not see it can read the pool's events.
    record_event(pool.pk, f"{caller.user} {'lifted' if gpus is None else 'set'} a project's quota.")
    audit.record(caller, audit.Kind.POOL, f"In pool {pool.name}, set the quota to {gpus} GPUs.", project)


@transaction.atomic
def set_cordon(caller: Caller, node: Node, cordon: str, reason: str = "") -> None:
    """Set a `Node.Cordon`, or lift it with an empty string. Draining a cordoned node keeps its reason."""
    caller.require_admin()
    locks.hold(Node, [node.pk])
    reason = (one_line(reason)[: Node.REASON_CHARS] or node.cordon_reason) if cordon else ""
    values = {"cordon": cordon, "cordon_reason": reason}
    if Node.objects.filter(pk=node.pk).exclude(**values).update(**values):
        verb = _CORDON_VERBS[cordon]
        record_event(node.pool_id, f"{caller.user} {verb} {node.name}{f': {reason}' if reason else '.'}", node=node)
        live.changed(live.agent_topic(node.pk))


@transaction.atomic
def forget_shape(caller: Caller, pool: Pool, shape_id: int) -> None:
    require_manager(caller, pool)
    locks.hold(Pool, [pool.pk])
    shape = first_or_404(
        pool.shapes.filter(pk=shape_id), "The pool has no such node shape; it may be forgotten already."
    )
    if shape.nodes.filter(removed_at=None).exists():
        raise Conflict("A node still has that shape. Remove the node first.")
    shape.delete()
    record_change(caller, pool, f"removed the node shape {shape}.")


def set_default_pool(caller: Caller, project: Project, pool: Pool | None) -> None:
    caller.require_role(project, Role.ADMIN)
    if pool:
        DefaultPool.objects.update_or_create(project=project, defaults={"pool": pool})
    else:
        DefaultPool.objects.filter(project=project).delete()
