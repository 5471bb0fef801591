"""Sign-on in Chromium, against a real OpenID provider on loopback."""

import re
import sys

import httpx
import pytest
from playwright.sync_api import expect

from tests.support import peers
from tests.support.services import free_port
from tests.support.site import POOLDECK

PROVIDER = """
[providers.{name}]
issuer = "{issuer}"
client_id = "pooldeck"
client_secret = "loopback"
domains = ["example.org"]
admin_groups = ["ops"]
groups = {{ ml = {{ vision = "member" }} }}
"""


def start_provider(site, *options):
    # The provider needs an older Authlib than the server's.
    port, folder = free_port(), peers.installed(("oidc-provider-mock==0.3.4", "authlib==1.6.5"))
    site.wait_for_output(
        site.spawn([sys.executable, "-m", "oidc_provider_mock", "--port", port, *options], PYTHONPATH=folder),
        "running on",
    )
    return f"http://127.0.0.1:{port}"


@pytest.fixture
def page(new_site, chromium_browser):
    issuers = {"corp": start_provider(new_site), "stale": start_provider(new_site, "--token-max-age", -600)}
    text = "".join(PROVIDER.format(name=name, issuer=issuer) for name, issuer in issuers.items())
    (path := new_site.folder / "sign-on.toml").write_text(f"passwords = false\n{text}")
    new_site.settings["POOLDECK_SIGN_ON"] = path
    with chromium_browser.new_context(base_url=new_site.start_server().url) as context:
        page = context.new_page()
        page.issuers = issuers
        yield page


def sign_in(page, provider="corp", path="/runs/", **claims):
    claims = {"email": "ada@example.org", "email_verified": True, "groups": ["ml"]} | claims
    httpx.put(f"{page.issuers[provider]}/users/1815", json=claims, trust_env=False).raise_for_status()
    # A live page reloads itself when it loses its session, which would replace the next address.
    page.goto("about:blank"), page.context.clear_cookies(), page.goto(path)
    page.get_by_role("link", name=f"Continue with {provider}").click()
    page.locator("input[name=sub]").first.fill("1815"), page.keyboard.press("Enter")


def test_groups_give_and_take_roles_and_a_terminal_signs_in(new_site, page):
    sign_in(page, groups=["ml", "ops"]), page.wait_for_url("/runs/")
    assert new_site.get("users/ada/").items() >= {"roles": {"vision": "member"}, "is_admin": True}.items()
    login = new_site.spawn([*POOLDECK, "login", new_site.url, "--browser"], POOLDECK_HOME=new_site.folder / "laptop")
    new_site.wait_for_output(login, "confirm the code")
    page.goto(re.search(r"http\S+", new_site.output(login))[0]), page.get_by_role("button", name="Confirm").dblclick()
    page.wait_for_url("/")
    new_site.wait_for_output(login, "as ada")
    sign_in(page, groups=[]), page.wait_for_url("/runs/")
    assert new_site.get("users/ada/").items() >= {"roles": {}, "is_admin": False}.items()


def test_a_wrong_state_an_expired_token_and_a_password_are_refused_and_a_link_still_works(new_site, page):
    sign_in(page, "stale")
    expect(page.get_by_text("could not be accepted")).to_be_visible()
    with page.expect_request("**/corp/done/**") as answer:
        sign_in(page, email_verified=False)
    expect(page.get_by_text("has not verified")).to_be_visible()
    expect(page.get_by_label("Password")).to_have_count(0)
    for url in (answer.value.url, re.sub("state=\\w+", "state=wrong", answer.value.url)):
        page.goto(url)
        expect(page.get_by_text("could not be accepted")).to_be_visible()
    assert [user["username"] for user in new_site.get("users/")["results"]] == ["admin"]
    page.goto(new_site.cli("user", "link", "admin").stdout.strip()), page.wait_for_url("/")
