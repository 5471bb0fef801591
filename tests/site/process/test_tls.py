"""A server that listens on loopback's addresses only, with the certificate that it would make for a network."""

import re
import subprocess

import pytest

from pooldeck.errors import PooldeckError
from pooldeck_server.site.process import tls
from tests.support.site import POOLDECK


def test_beyond_loopback_the_server_makes_one_certificate_unless_it_is_told_not_to(tmp_path, monkeypatch):
    monkeypatch.setenv("POOLDECK_HOME", str(tmp_path)), (tmp_path / "server").mkdir()
    assert tls.files_for("127.0.0.1") is None
    files = tls.files_for("0.0.0.0")
    assert tls.describe(*files) == tls.describe(*tls.files_for("::"))
    assert not files[1].stat().st_mode & 0o77 and not tls.describe(*files)[1]
    monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))
    assert tls.describe(*files)[1]
    with pytest.raises(PooldeckError, match="as PEM"):
        tls.describe(tmp_path / "missing", files[1])
    monkeypatch.setenv("POOLDECK_PLAIN_HTTP", "1")
    assert tls.files_for("0.0.0.0") is None


def test_a_login_a_node_and_its_task_pin_the_certificate(tls_site):
    site, laptop = tls_site, {"POOLDECK_HOME": tls_site.folder / "laptop"}
    fingerprint = re.search(r"fingerprint is (\w+)", site.output(site.server))[1]
    for flags, expected in (([], "Nothing was sent"), (["--fingerprint", "0" * 64], "another fingerprint")):
        assert expected in site.cli("login", site.url, *flags, stdin=site.token, **laptop).stderr
    site.cli(
        "login", site.url.removeprefix("https://"), "--fingerprint", fingerprint, stdin=site.token, **laptop
    ).check_returncode()
    assert "speaks TLS" in site.cli("runs", POOLDECK_URL=site.url.replace("https", "http"), POOLDECK_TOKEN="x").stderr

    site.post("pools/", name="lab")
    browser = site.browser()
    browser.get(page := "/compute/pools/lab/add-node/")
    text = browser.post(
        page, data={"csrfmiddlewaretoken": browser.cookies["pooldeck_csrf"]}, headers={"Origin": site.url}
    ).text
    variables = dict(re.findall(r"(POOLDECK_(?:TOKEN|CERTIFICATE))=([\w+/=]+)", text))
    curl = ["curl", "-fsS", *re.search(r"-k --pinnedpubkey \S+", text)[0].split(), f"{site.url}/healthz"]
    assert not subprocess.run(curl, capture_output=True).returncode
    node = site.spawn(
        [*POOLDECK, "agent", "--pool", "lab"],
        POOLDECK_HOME=site.folder / "node",
        POOLDECK_URL=site.url,
        HOME=site.user_home,
        **variables,
    )
    site.wait_for_output(node, "is online")
    (work := site.folder / "work").mkdir(), (work / "w").write_text("1")
    script = "import pooldeck; pooldeck.init().log_file('w'); print(len(pooldeck.Client().runs()))"
    done = site.cli("submit", "--wait", "--", "python", "-c", script, cwd=work, **laptop)
    assert not done.returncode and site.get("runs/1/artifacts/")["count"] == 1, done

    site.cli("backup", backup := site.folder / "backup.zip").check_returncode()
    site.cli("restore", backup, POOLDECK_HOME=site.folder / "restored").check_returncode()
    assert (site.folder / "restored/server/tls.pem").read_text() == (site.home / "server/tls.pem").read_text()
