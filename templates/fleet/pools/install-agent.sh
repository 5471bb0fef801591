#!/bin/sh
# Installs this server's Pooldeck on a node and starts its agent.
#   Needs:      POOLDECK_URL, POOLDECK_POOL, and a join token in POOLDECK_TOKEN
#   --service   as root: install in /opt/pooldeck and run under systemd, isolating tasks
#   --no-torch  leave out torch, which only the benchmark needs
# Other options go to `pooldeck agent`.
set -eu

fail() {
    echo "$1" >&2
    exit 1
}

make_environment() {
    for python in python3 python3.14 python3.13 python3.12 python3.11; do
        # Isolated tasks run this interpreter too, so it must not lie in a private home.
        if "$python" -c "import sys, ensurepip; sys.exit(sys.version_info < (3, 11) or
            $service and sys.base_prefix.startswith(('/root', '/home')))" 2>/dev/null; then
            "$python" -m venv --clear "$prefix"
            return
        fi
    done
    echo "There is no Python 3.11 or later with venv here; getting one through uv."
    if ! command -v uv >/dev/null; then
        python3 -m pip install --quiet --target "$scratch/uv" uv ||
            fail "Install Python 3.11 or later with its venv module, or uv, and run this again."
        PATH="$scratch/uv/bin:$PATH"
    fi
    rm -rf "$prefix"
    UV_PYTHON_INSTALL_DIR="$prefix-python" uv venv --quiet --seed --no-project --python '>=3.11' "$prefix"
}

install_package() {
    wheel="$scratch/{{ wheel }}"
    # On stdin, the token stays out of the process list.
    echo "Authorization: Bearer $POOLDECK_TOKEN" | curl {{ curl_options }}-fsS -H @- -o "$wheel" "$POOLDECK_URL/api/v1/install/{{ wheel }}"
    "$prefix/bin/python" -m pip --version >/dev/null 2>&1 || make_environment
    echo "Installing Pooldeck in $prefix."
    "$prefix/bin/python" -m pip install --quiet --disable-pip-version-check --force-reinstall --no-deps "$wheel"
    "$prefix/bin/python" -m pip install --quiet --disable-pip-version-check "$wheel"
    if [ "$torch" = 1 ]; then "$prefix/bin/pooldeck" install-torch; fi
}

start_service() {
    mkdir -p /etc/pooldeck
    touch /etc/pooldeck/agent.env
    chmod 600 /etc/pooldeck/agent.env
    # An admin's own lines survive an upgrade.
    kept=$(grep -Ev "^POOLDECK_(URL|POOL|TOKEN|CERTIFICATE${POOLDECK_NODE:+|NODE})=" /etc/pooldeck/agent.env || true)
    printf 'POOLDECK_URL=%s\nPOOLDECK_POOL=%s\nPOOLDECK_TOKEN=%s\n%s\n' \
        "$POOLDECK_URL" "$POOLDECK_POOL" "$POOLDECK_TOKEN" "$kept" >/etc/pooldeck/agent.env
    if [ -n "${POOLDECK_CERTIFICATE:-}" ]; then echo "POOLDECK_CERTIFICATE=$POOLDECK_CERTIFICATE" >>/etc/pooldeck/agent.env; fi
    if [ -n "${POOLDECK_NODE:-}" ]; then echo "POOLDECK_NODE=$POOLDECK_NODE" >>/etc/pooldeck/agent.env; fi
    cp "$prefix"/lib/python*/site-packages/pooldeck/node/agent/pooldeck-agent.service /etc/systemd/system/
    systemctl daemon-reload
    systemctl enable --quiet pooldeck-agent
    systemctl restart pooldeck-agent
    echo "The agent is starting. To follow it: journalctl -fu pooldeck-agent"
}

# All in a function, so that a download cut short runs nothing.
main() {
    service=0 torch=1
    for option; do
        shift
        case "$option" in
        --service) service=1 ;;
        --no-torch) torch=0 ;;
        *) set -- "$@" "$option" ;;
        esac
    done
    [ -n "${POOLDECK_URL:-}" ] && [ -n "${POOLDECK_POOL:-}" ] && [ -n "${POOLDECK_TOKEN:-}" ] ||
        fail 'Set POOLDECK_URL, POOLDECK_POOL and POOLDECK_TOKEN, as the "Add a node" page shows.'
    # cloud-init sets no HOME.
    prefix="${POOLDECK_HOME:-${HOME:-/root}/.pooldeck}/agent-python"
    if [ "$service" = 1 ]; then
        [ "$(id -u)" = 0 ] || fail "--service needs root. Run it through sudo -E."
        [ $# = 0 ] || fail "With --service, put the agent's settings in /etc/pooldeck/agent.env instead of $1."
        command -v systemctl >/dev/null || fail "This machine has no systemd. Leave out --service."
        prefix=/opt/pooldeck
        umask 022
    fi
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    install_package </dev/null
    rm -rf "$scratch"
    if [ "$service" = 1 ]; then start_service; else exec "$prefix/bin/pooldeck" agent "$@"; fi
}

main "$@"
