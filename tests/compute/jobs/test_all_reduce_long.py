"""The all-reduce benchmark with real agents and gloo, on hosts that are network namespaces."""

import json
import subprocess
import sys

import pytest

from tests.support import network
from tests.support.site import POOLDECK


@pytest.fixture
def hosts():
    with network.hosts(3) as names:
        yield names


def limit_link(host, rate):
    # The limit makes the network slower than this machine's CPUs, as a real one is.
    shaping = ["tbf", "rate", rate, "burst", "256kb", "latency", "50ms"]
    subprocess.run([*network.on(host), "tc", "qdisc", "replace", "dev", "cable", "root", *shaping], check=True)


@pytest.mark.timeout(400)
def test_the_node_whose_link_is_slow_is_named(hosts, new_site):
    site = new_site
    site.settings["no_proxy"] = "*"
    site.attach(
        site.spawn(
            [*network.on(hosts[0]), *POOLDECK, "up", "--host", "0.0.0.0", "--plain-http", "--no-agent", "--no-browser"]
        )
    )
    joining = {"POOLDECK_URL": f"http://{network.address_of(0)}:{site.port}", "POOLDECK_TOKEN": site.token}
    for number, (host, rate) in enumerate(zip(hosts, ("500mbit", "100mbit", "500mbit"), strict=True)):
        limit_link(host, rate)
        site.start_agent(name=f"node-{number}", launcher=network.on(host), **joining)

    def pooldeck(*arguments):
        process = site.spawn([*network.on(hosts[0]), *POOLDECK, *arguments])
        assert process.wait() == 0, site.output(process)
        return site.output(process)

    output = pooldeck("benchmark", "--all-reduce", "--nodes", 3, "--seconds", 2)
    run = json.loads(pooldeck("show", 1, "--json"))
    (warning,) = run["warnings"]
    assert warning.startswith("Node node-1 is slower than its peers") and warning in output
    # No result can be above the slow link's 0.0125 GB/s, beyond its burst.
    assert all(0 < task["attempts"][0]["facts"]["bus_gb_per_second"] < 0.014 for task in run["tasks"])

    script = "import os; print(os.environ['GLOO_SOCKET_IFNAME'], os.environ['NCCL_SOCKET_IFNAME'])"
    assert pooldeck("submit", "--wait", "--nodes", 2, "--", sys.executable, "-c", script).count("cable =cable") == 2
