"""The server under a path prefix, behind nginx with TLS."""

import ssl

import httpx
from playwright.sync_api import expect

from tests.support.flows import UserFlow
from tests.support.nginx import start_proxy
from tests.support.services import free_port

FLOW = """
    @card
    @step
    def start(self):
        current.card.append(Markdown("# Under a path"))
        self.next(self.end)
"""
TASK = """
    import time, pooldeck
    run = pooldeck.init()
    open("page.html", "w").write("<p>In a frame</p>")
    run.log_file("page.html")
    for step in range(6000):
        run.log({"n": step})
        print("line", step)
        time.sleep(0.1)
"""


def test_pages_api_sockets_files_agents_and_flows_all_work_there(install, chromium_browser):
    port = free_port()
    public = f"https://localhost:{port}/tools/deck"
    site = install.site(POOLDECK_PUBLIC_URL=f"{public}/").start_server()
    start_proxy(site, [site.port], port, with_tls=True)
    certificate = site.folder / "proxy.crt"
    through = {
        "POOLDECK_URL": public,
        "POOLDECK_TOKEN": site.token,
        "SSL_CERT_FILE": certificate,
        "REQUESTS_CA_BUNDLE": None,
        "CURL_CA_BUNDLE": None,
    }
    site.start_agent(**through)
    flow = UserFlow(site, FLOW)
    flow.run("run", "--with", "pool", **through)
    run = site.wait_for(site.submit(TASK), "running")
    assert run["url"] == f"{public}/runs/{run['number']}/"
    assert f"works once): {public}/sign-in/link/" in site.output(site.server)

    context, problems = chromium_browser.new_context(ignore_https_errors=True), []
    page = context.new_page()
    page.on("response", lambda answer: answer.status < 400 or problems.append(answer.url))
    page.on("request", lambda request: request.url.startswith((f"{public}/", "data:")) or problems.append(request.url))
    page.goto(site.post("sign-in-links/", run=run["id"])["url"])
    line = page.locator("live-card [data-line]")
    expect(line).to_contain_text("line")
    expect(line).not_to_have_text(line.inner_text())
    page.get_by_role("link", name="Charts").click()
    expect(page.locator(".uplot").first).to_be_visible()
    page.get_by_role("link", name="Logs").first.click()
    expect(page.get_by_text("line 1", exact=True)).to_be_attached()
    page.get_by_role("link", name="Files").click()
    page.get_by_role("link", name="page.html").first.click()
    expect(page.frame_locator("iframe").get_by_text("In a frame")).to_be_visible()
    page.get_by_role("button", name="Cancel run").first.click()
    with page.expect_navigation():
        page.get_by_role("dialog").get_by_role("button", name="Cancel run").click()
    site.wait_for(run["id"], "cancelled")
    page.goto(f"{public}/runs/{flow.number}/tasks/{flow.tasks('start')[0]['number']}/")
    expect(page.frame_locator("iframe").first.get_by_text("Under a path").first).to_be_visible()
    for path in ("", "/runs/", "/compute/", "/settings/tokens/", "/api/v1/docs/", "/admin/"):
        page.goto(f"{public}{path or '/'}")
    assert problems == []
    assert {(cookie["path"], cookie["secure"]) for cookie in context.cookies()} == {("/tools/deck/", True)}

    trusting = ssl.create_default_context(cafile=certificate)
    assert (
        "max-age"
        in httpx.get(f"{public}/healthz", verify=trusting, trust_env=False).headers["strict-transport-security"]
    )
    plain = httpx.get(f"{site.url}/runs/?a=1", headers={"X-Forwarded-Proto": "http"}, trust_env=False)
    assert plain.headers["location"] == f"{public}/runs/?a=1"
    checked = site.cli("manage", "check", "--deploy", "--fail-level", "WARNING")
    assert (checked.returncode, "no issues" in checked.stdout) == (0, True), checked.stderr
