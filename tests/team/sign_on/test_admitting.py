import dataclasses

import pytest
from django.test import Client

from pooldeck.errors import PooldeckError
from pooldeck_server.core import sign_on_file
from pooldeck_server.core.errors import Forbidden
from pooldeck_server.team.sign_on.actions import admit

CORP = sign_on_file.Provider(
    "https://id.example.org", "x", domains=["example.org"], groups={"ml": {"default": "admin"}}
)
ADA = {"sub": "1", "email": "Ada@example.org", "email_verified": True, "preferred_username": "admin"}


def test_only_a_verified_address_in_the_providers_domain_claims_an_account(cluster):
    cluster.api.patch("/api/v1/users/admin/", {"email": "ada@example.org"})
    by_groups = dataclasses.replace(CORP, issuer="https://other.example", domains=[])
    assert admit(by_groups, ADA | {"groups": ["ml"], "email": "eve@example.org"}).username.startswith("admin-")
    for claims in ({"email_verified": False}, {"email_verified": "false"}, {"email": "ada@example.org.evil"}):
        with pytest.raises(Forbidden):
            admit(CORP, ADA | claims)
    assert admit(CORP, ADA) == cluster.admin.user != admit(CORP, ADA | {"sub": "2"})
    assert admit(by_groups, ADA | {"sub": "3", "groups": "ml"}) != cluster.admin.user


def test_leaving_the_last_group_ends_its_roles_but_not_one_given_by_hand(cluster):
    provider = dataclasses.replace(CORP, domains=[], groups={"ml": {"default": "admin", "vision": "viewer"}})
    name = admit(provider, ADA | {"groups": ["ml"]}).username
    cluster.api.put(f"/api/v1/projects/vision/members/{name}/", {"role": "member"})
    with pytest.raises(Forbidden, match="no group"):
        admit(provider, ADA | {"groups": ["*"]})
    assert cluster.get(f"users/{name}/")["roles"] == {"vision": "member"}


def test_without_passwords_the_form_is_refused(cluster, settings):
    settings.SIGN_ON = sign_on_file.SignOn(False, {"corp": CORP})
    cluster.admin.user.set_password("correct horse"), cluster.admin.user.save()
    assert Client().post("/sign-in/", {"username": "admin", "password": "correct horse"}).status_code == 403


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ("domain = ['a.org']", "no key `domain`"),
        ("", "anyone with an account"),
        ("groups.a.b = 'owner'", "one of"),
        ("=", "line 4"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, monkeypatch, more, problem):
    (path := tmp_path / "s.toml").write_text(
        f"\ufeff[providers.a]\r\nissuer = 'https://a.org'\r\nclient_id = 'x'\r\n{more}"
    )
    monkeypatch.setenv("FILE", str(path))
    with pytest.raises(PooldeckError, match=problem):
        sign_on_file.read("FILE")


def test_a_terminal_gets_its_token_once_and_only_after_the_confirmation(cluster, browser):
    def ask(route, **content):
        return Client().post(f"/api/v1/logins/{route}", content, "application/json")

    login = ask("", machine="laptop").json()
    browser.get(page := f"/sign-in/device/?code={login['code'].lower()}")
    assert ask("token/", secret=login["secret"]).json() == {"token": None}
    browser.post(page)
    assert ask("token/", secret=login["secret"]).json()["token"].startswith("pdu_")
    assert ask("token/", secret=login["secret"]).status_code == 404
    assert [ask("", machine="x").status_code for _ in range(21)][-2:] == [200, 429]
