import html
import io
import json
import re
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone
from PIL import Image

from pooldeck_server.team.accounts import actions as accounts
from pooldeck_server.team.accounts.models import Membership, Project
from pooldeck_server.tracking.reports.models import Link
from tests.support import media
from tests.support.cluster import browser_of, downloaded

REPORT = "/runs/reports/1/"


def png(shade):
    Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def author(cluster):
    caller = cluster.add_user("author", default="member", other="member")
    run = cluster.script(caller)
    run.describe(name="ours"), run.log(loss={0: 1, 1: 0.5}), run.upload("pic", png(1), kind="image", step=0)
    media.log_table(run, "eval", ["answer"], [["Paris"]]), run.print("a log line"), run.exit()
    cluster.finished(metrics={"loss": 3}, project="other", name="elsewhere", by=caller)
    page = browser_of(caller)
    panels = [{"metrics": ["loss"], "search": ""}, {"type": "media", "name": "pic", "runs": [1, 2]}]
    for place, panel in enumerate([*panels, {"type": "table", "name": "eval", "runs": [1]}]):
        assert page.post("/runs/reports/panels/", {"to": 1 if place else "new:default", "panel": json.dumps(panel)}).url
    return page


def link_of(author):
    return re.search(r"/shared/\w+/", author.post(f"{REPORT}links/", {"days": 1}).text)[0]


def picture_in(page):
    return html.unescape(re.search(r'class="picture" src="([^"]+)', page)[1])


def test_a_link_shows_the_panels_and_nothing_else(author):
    link, stranger = link_of(author), Client()
    page = stranger.get(link)
    assert "ours" in page.text and "Paris" in page.text and page["Referrer-Policy"] == "no-referrer"
    assert not any(private in page.text for private in ("elsewhere", "a log line", "/api/", "/runs/"))
    assert downloaded(stranger.get(picture_in(page.text))) == png(1)
    assert stranger.get(picture_in(page.text) + "x").status_code == 404
    author.post(f"{REPORT}edit/", {"title": "Now", "text": "Only prose."})
    assert stranger.get(picture_in(page.text)).status_code == 404


@pytest.mark.parametrize("cause", ["revoked", "expired", "turned off", "setting", "left"])
def test_a_link_stops_working(author, browser, settings, cause):
    link = link_of(author)
    picture = picture_in(Client().get(link).text)
    {
        "revoked": lambda: author.post(f"{REPORT}links/", {"revoke": 1}),
        "expired": lambda: Link.objects.update(expires_at=timezone.now() - timedelta(seconds=1)),
        "turned off": lambda: browser.post("/runs/reports/links/", {"project": "default"}),
        "setting": lambda: setattr(settings, "REPORT_LINKS", False),
        "left": lambda: Membership.objects.filter(user__username="author").delete(),
    }[cause]()
    assert Client().get(link).status_code == Client().get(picture).status_code == 404


def test_a_frozen_report_outlives_its_runs_and_a_live_one_follows(cluster, author, stored_files):
    cluster.finished(metrics={"loss": 2}, name="second")
    author.post(f"{REPORT}freeze/", {"frozen": 1})
    cluster.finished(metrics={"loss": 2}, name="third")
    cluster.api.delete("/api/v1/runs/1/"), cluster.tick(1), cluster.work()
    author.post(f"{REPORT}edit/", {"title": "Renamed", "text": author.get(f"{REPORT}edit/").context["report"].text})
    page = author.get(REPORT).text
    assert "second" in page and "third" not in page and "Paris" in page
    assert downloaded(author.get(picture_in(page))) == png(1)
    author.post(f"{REPORT}freeze/"), cluster.tick(1), cluster.work()
    assert "third" in author.get(REPORT).text and stored_files() == []


def test_an_export_needs_nothing_else(author):
    page = author.get(f"{REPORT}export/").text
    assert "Paris" in page and "data:image/png;base64" in page
    assert not re.findall(r'(?:src|href)="(?!data:)', page)


def test_a_wrong_panel_is_refused_with_its_line_and_nothing_typed_is_lost(author):
    page = author.post(
        f"{REPORT}edit/", {"title": "T", "text": 'My words\r\n\r\n```Panel\r\n{"metric": 1}\r\n```'}
    ).text
    assert "Line 3" in page and "My words" in page


def test_a_panel_of_another_projects_runs_is_refused(cluster, author):
    accounts.set_role(cluster.admin, Project.objects.get(name="other"), "author", "viewer")
    answer = author.post("/runs/reports/panels/", {"to": 1, "panel": '{"metrics": ["loss"], "runs": [2]}'})
    assert answer.status_code == 400 and "own project" in answer.text
