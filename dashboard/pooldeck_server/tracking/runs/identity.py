"""Resolves a bearer token to its owner, for both the API and the sockets."""

from pooldeck_server.fleet.pools import selectors as pools
from pooldeck_server.fleet.pools.models import JoinToken, LoginAgent, Node
from pooldeck_server.team.accounts import actions as accounts
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.tokens import Prefix
from pooldeck_server.tracking.runs import task_tokens

Identity = Caller | Node | LoginAgent | JoinToken | task_tokens.EngineJob


def identify(authorization: bytes) -> Identity | None:
    scheme, _, token = authorization.decode("latin-1").partition(" ")
    token = token.strip() if scheme.lower() == "bearer" else ""
    if token.startswith(Prefix.USER):
        return accounts.use_token(token)
    if token.startswith(Prefix.TASK):
        return task_tokens.caller_for(token)
    if token.startswith(Prefix.RUNNER):
        return task_tokens.engine_job_for(token)
    if token.startswith(Prefix.NODE):
        return pools.node_with_credential(token) or pools.login_agent_with_credential(token)
    return pools.join_token(token) if token.startswith(Prefix.JOIN) else None
