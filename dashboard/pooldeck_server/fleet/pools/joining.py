"""Lets a machine join a pool: creates join tokens and install commands, and issues the node's own credential."""

import shlex
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from pooldeck.protocol.names import clean_name
from pooldeck_server.core import live, locks, pinning
from pooldeck_server.core.errors import Conflict, Forbidden, Refused
from pooldeck_server.fleet.pools import backends, setup
from pooldeck_server.fleet.pools.actions import ensure_pool, record_event
from pooldeck_server.fleet.pools.models import JoinToken, LoginAgent, Node, Pool
from pooldeck_server.team.accounts import tokens
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.audit import recording as audit

JOIN_TOKEN_HOURS = 24
MAX_JOIN_TOKEN_HOURS = 24 * 365


def create_join_token(
    caller: Caller, pool: Pool, hours: int | None = JOIN_TOKEN_HOURS, for_instances: bool = False
) -> tuple[JoinToken, str]:
    caller.require_admin()
    _require_agents(pool)
    secret = tokens.new(tokens.Prefix.JOIN)
    audit.record(caller, audit.Kind.POOL, f"In pool {pool.name}, made a join token.")
    terms = {"expires_at": timezone.now() + timedelta(hours=hours) if hours else None, "for_instances": for_instances}
    return pool.join_tokens.create(created_by=caller.user, **terms, **tokens.stored_form(secret)), secret


def _require_agents(pool: Pool) -> None:
    if pool.kind.agent_option:
        raise Conflict(f"Pool {pool.name} runs on {pool.kind.label}, so its agent is `{pool.agent_command}`.")
    if pool.is_engine:
        raise Conflict(
            f"Pool {pool.name} runs on {pool.get_backend_display()}, so no agent joins it. Name another pool."
        )


def revoke_join_token(caller: Caller, pool: Pool, token_id: int) -> None:
    caller.require_admin()
    if JoinToken.objects.valid().filter(pool=pool, pk=token_id).update(revoked_at=timezone.now()):
        audit.record(caller, audit.Kind.POOL, f"In pool {pool.name}, revoked a join token.")


@transaction.atomic
def join(authority: Caller | JoinToken, pool_name: str, node_name: str) -> tuple[Node, str]:
    """Register a node and return it with its credential. A reinstalled machine can take its old name back."""
    if isinstance(authority, JoinToken):
        pool = authority.pool
        if pool.name != clean_name(pool_name, "pool"):
            raise Forbidden(f"That join token is for pool {pool.name}. Use --pool {pool.name}, or another token.")
    elif authority.is_admin:
        pool = ensure_pool(authority, pool_name)
    else:
        raise Forbidden('Adding a node needs a join token. An admin makes one on the pool\'s "Add a node" page.')

    _require_agents(pool)
    name, secret = clean_name(node_name, "node"), tokens.new(tokens.Prefix.NODE)
    locks.hold(Pool, [pool.pk])
    locks.hold(Node, pool.nodes.filter(name=name).values("pk"))
    node = pool.nodes.filter(name=name).first() or Node(pool=pool, name=name)
    node.is_instance = name in pool.report.get("instances", ())
    # A response may have been lost, so an instance may join again until its agent has connected.
    if isinstance(authority, JoinToken) and authority.for_instances and (node.cpus or not node.is_instance):
        raise Forbidden(f"That token admits only new instances of the pool's group, and {name} is none, or not yet.")
    if node.is_online:
        raise Conflict(f"Pool {pool.name} already has a node {name} online. Give this one another --name.")
    if node.removed_at and isinstance(authority, JoinToken) and authority.created_at < node.removed_at:
        raise Forbidden(f"Node {name} was removed after that join token was made. Ask an admin for a new token.")
    # Clearing the version makes the next hello store the inventory again, so the node counts in its pool.
    node.credential_digest, node.removed_at, node.agent_version = tokens.digest(secret), None, ""
    node.save()
    record_event(pool.pk, f"{name} joined.", node=node)
    audit.record(
        authority if isinstance(authority, Caller) else None, audit.Kind.POOL, f"{name} joined pool {pool.name}."
    )
    live.changed(live.agent_topic(node.pk))
    return node, secret


@transaction.atomic
def join_login_agent(caller: Caller, pool: str, backend: str, place: str) -> tuple[LoginAgent, str]:
    """Return the agent of the caller's own pool with a new credential, which can do nothing but serve that pool."""
    caller.require_whole_account()
    if backend not in backends.by_name() or not backends.by_name()[backend].agent_option:
        raise Refused(f"This server has no kind of pool {backend[:80]!r} with an agent on a login node.")
    found = Pool.objects.filter(name=clean_name(pool, "pool")).first() or setup.create_pool(
        caller, pool, backend=backend
    )
    if (found.owner, found.backend) != (caller.user, backend):
        whose = f"belongs to {found.owner}" if found.owner else f"is of the kind {found.kind.label}"
        raise Conflict(f"Pool {found.name} {whose}. Choose another name with --pool.")
    locks.hold(Pool, [found.pk])
    agent, secret = found.login_agent, tokens.new(tokens.Prefix.NODE)
    setup.require_same_place(agent, place)
    agent.credential_digest = tokens.digest(secret)
    agent.save(update_fields=["credential_digest"])
    return agent, secret


def command(url: str, pool_name: str, secret: str, shell: str) -> str:
    """Return the install command. The token is never an argument, and its variable ends with the subshell."""
    # If curl were piped straight into the shell, a refusal would be an empty script, which succeeds.
    advice = "No install script. After error 401, the join token is revoked or expired: get a new command."
    pinned = "".join(f" {name}={value}" for name, value in pinning.variables().items())
    return (
        f"(export POOLDECK_URL={shlex.quote(url)} POOLDECK_POOL={pool_name} POOLDECK_TOKEN={secret}{pinned}\n"
        ' script=$(echo "Authorization: Bearer $POOLDECK_TOKEN" |\n'
        f'  curl {pinning.curl_options()}-fsS -H @- "$POOLDECK_URL/api/v1/install/agent.sh") ||\n'
        f"  {{ echo '{advice}' >&2; exit 1; }}\n"
        f" printf '%s\\n' \"$script\" | {shell})"
    )


def new_user_data(caller: Caller, pool: Pool) -> str:
    """Return user data for a launch template. cloud-init runs it once, with the instance's id in INSTANCE_ID."""
    caller.require_admin()
    if not pool.kind.autoscales:
        raise Conflict(f"Pool {pool.name} has no Auto Scaling group, so it has no user data.")
    secret = create_join_token(caller, pool, hours=None, for_instances=True)[1]
    joining = command(pool.server_url, pool.name, secret, "sh -s -- --service")
    return (
        "#!/bin/bash\n"
        "set -o pipefail\n"
        'export POOLDECK_NODE="${INSTANCE_ID:-$(cat /var/lib/cloud/data/instance-id)}"\n'
        f"until {joining}\n"
        "do sleep 15; done\n"
    )
