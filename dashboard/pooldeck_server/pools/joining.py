"""The commands with which a machine joins a pool."""

import shlex

from pooldeck_server.accounts.caller import Caller
from pooldeck_server.errors import Conflict
from pooldeck_server.pools import actions, backend_settings
from pooldeck_server.pools.models import Pool


def command(url: str, pool_name: str, secret: str, shell: str) -> str:
    """The token travels in a variable and on stdin, never in an argument, and the subshell forgets it."""
    return (
        f"(export POOLDECK_URL={shlex.quote(url)} POOLDECK_POOL={pool_name} POOLDECK_TOKEN={secret}\n"
        f' echo "Authorization: Bearer $POOLDECK_TOKEN" | curl -fsS -H @- "$POOLDECK_URL/api/v1/install/agent.sh" |\n'
        f" {shell})"
    )


def new_user_data(caller: Caller, pool: Pool) -> str:
    """For a launch template. cloud-init runs it once, with the instance's id in INSTANCE_ID."""
    caller.require_admin()
    if pool.backend != Pool.Backend.EC2:
        raise Conflict(f"Pool {pool.name} has no Auto Scaling group, so it has no user data.")
    secret = actions.create_join_token(caller, pool, hours=None, for_instances=True)[1]
    joining = command(backend_settings.server_url(pool), pool.name, secret, "sh -s -- --service")
    return (
        "#!/bin/bash\n"
        "set -o pipefail\n"
        'export POOLDECK_NODE="${INSTANCE_ID:-$(cat /var/lib/cloud/data/instance-id)}"\n'
        f"until {joining}\n"
        "do sleep 15; done\n"
    )
