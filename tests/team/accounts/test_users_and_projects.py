"""Creating and changing users and projects."""

import re

import pytest
from django.test import Client

from pooldeck_server.team.accounts import actions
from pooldeck_server.team.accounts.models import Membership, User
from tests.support.cluster import api_of, api_with, browser_of


def test_an_admin_invites_a_user_who_sets_a_password_and_makes_a_token(cluster, browser):
    page = browser.post("/settings/users/", {"username": "Newcomer", "project": "default", "role": "viewer"}).text
    link = re.search(r"(/sign-in/link/[^<]+)<", page)[1].replace("&amp;", "&")
    newcomer = Client()
    assert "no password yet" in newcomer.post(link, follow=True).text
    newcomer.post("/settings/", {"new_password1": "tensor squared", "new_password2": "tensor squared"})
    assert Client().post("/sign-in/", {"username": "newcomer", "password": "tensor squared"}).url == "/"

    secret = re.search(r"pdu_\w{48}", newcomer.post("/settings/tokens/", {"name": "laptop"}).text)[0]
    assert secret not in newcomer.get("/settings/tokens/").text
    assert api_with(secret).get("/api/v1/projects/").json()["results"][0]["role"] == "viewer"
    newcomer.post(f"/settings/tokens/{User.objects.get(username='Newcomer').tokens.get().pk}/revoke/")
    assert api_with(secret).get("/api/v1/me/").status_code == 401


def test_projects_are_made_staffed_and_given_a_pool(cluster, browser):
    cluster.add_node()
    cluster.add_user("colleague")
    page = browser.post("/settings/projects/", {"name": "Vision"}).url
    browser.post(page, {"username": "colleague", "role": "admin"})
    browser.post(f"{page}default-pool/", {"pool": "lab"})
    membership = Membership.objects.get()
    assert (membership.project.name, membership.role, membership.project.default_pool.pool.name) == (
        "vision",
        "admin",
        "lab",
    )
    browser.post(f"{page}remove-member/", {"username": "colleague"})
    assert not Membership.objects.exists()


@pytest.mark.parametrize("username", ["ADA", "\uff41\uff44\uff41", "\uff21\uff24\uff21"], ids=ascii)
def test_a_name_is_taken_in_any_case_and_in_full_width_letters(cluster, username):
    cluster.add_user("ada")
    assert cluster.api.post("/api/v1/users/", {"username": username}).status_code == 409


def test_changing_a_users_rights_keeps_a_password_that_was_set_meanwhile(cluster):
    user = cluster.add_user("ada").user
    User.objects.filter(pk=user.pk).update(password="newer")
    actions.update_user(cluster.admin, user, is_admin=True, is_active=True, unix_account="ada")
    user.refresh_from_db()
    assert (user.password, user.is_superuser, user.is_staff, user.unix_account) == ("newer", True, True, "ada")


def test_a_member_of_another_project_is_told_how_to_choose_it(cluster, browser):
    member = cluster.add_user("kim", vision="member")
    assert "export POOLDECK_PROJECT=vision" in browser_of(member).get("/").text
    assert "POOLDECK_PROJECT" not in browser.get("/").text
    assert "POOLDECK_PROJECT or --project" in api_of(member).get("/api/v1/projects/default/secrets/").json()["detail"]
