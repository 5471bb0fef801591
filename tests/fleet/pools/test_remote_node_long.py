"""The "Add a node" command, run on another host. The hosts are two linked network namespaces."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import network
from tests.support.network import ip
from tests.support.site import POOLDECK, wait_until

SERVER, NODE = network.address_of(0), network.address_of(1)
READ_THE_PAGE = """
import html, re, ssl, sys, httpx
browser = httpx.Client(follow_redirects=True, trust_env=False, verify=ssl.create_default_context(cafile=sys.argv[3]))
browser.headers["Origin"] = sys.argv[2]
browser.get(sys.argv[1])
form = {"csrfmiddlewaretoken": browser.cookies["pooldeck_csrf"], "name": "remote"}
page = browser.post(browser.post(sys.argv[2] + "/compute/new-pool/", data=form).url, data=form).text
print(html.unescape(re.findall(r"<code>(\\(export.*?)</code>", page, re.S)[-1]))
"""


@pytest.fixture
def hosts():
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    with network.hosts(2) as names:
        yield names


def test_the_pasted_command_adds_a_node_that_survives_a_pulled_cable(hosts, new_site):
    site, (on_server, on_node) = new_site, map(network.on, hosts)
    site.settings |= {"POOLDECK_LOST_AFTER_SECONDS": 3, "no_proxy": "*"}
    server = site.spawn([*on_server, *POOLDECK, "up", "--host", SERVER, "--no-agent", "--no-browser"])
    site.attach(server)

    def there(*command):
        return subprocess.run(
            [*on_server, *command], env=site.env(), cwd=site.folder, stdout=subprocess.PIPE, text=True
        ).stdout

    def state():
        return json.loads(there(*POOLDECK, "show", "1", "--json"))["state"]

    link = next(word for word in site.output(server).split() if "token=" in word)
    pasted = there(sys.executable, "-c", READ_THE_PAGE, link, site.url, site.home / "server/tls.pem")
    # The node reaches no package index, so it borrows this environment's copies of the dependencies.
    packages = os.pathsep.join(path for path in sys.path if path.endswith("-packages"))
    offline = {"PYTHONPATH": packages, "PIP_NO_INDEX": "1", "POOLDECK_HOME": site.folder / "node"}
    agent = site.spawn([*on_node, "sh", "-c", pasted], HOME=site.user_home, **offline)
    site.wait_for_output(agent, "is online in pool remote", seconds=120)

    (site.folder / "code").mkdir()
    (site.folder / "code/job.sh").write_text("ip -brief address show cable; while [ ! -e done ]; do sleep 0.1; done")
    there("sh", "-c", f"cd code && {' '.join(POOLDECK)} submit -- sh job.sh")
    wait_until(lambda: NODE in there(*POOLDECK, "logs", "1"))
    ip("-n", hosts[1], "link", "set", "cable", "down")
    wait_until(lambda: state() == "lost")
    ip("-n", hosts[1], "link", "set", "cable", "up")
    wait_until(lambda: state() == "running")
    next(site.folder.glob("node/agents/remote/*/work/*/job.sh")).with_name("done").touch()
    wait_until(lambda: state() == "completed")
    assert list(site.folder.glob("node/agent-python/lib/*/site-packages/pooldeck_server/static/vendor/uplot.js"))
