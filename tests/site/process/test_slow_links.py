"""What keeps pages quick on a slow network."""

import re


def test_a_browser_keeps_scripts_and_styles_without_asking_again(tracker):
    with tracker.client(None) as browser:
        addresses = re.findall(r'"(/static/[^"]+\.(?:js|css))"', browser.get(f"{tracker.url}/sign-in/").text)
        kept = {browser.get(tracker.url + one).raise_for_status().headers["Cache-Control"] for one in addresses}
        assert len(addresses) > 10 and all("immutable" in one for one in kept)
        assert browser.get(f"{tracker.url}/static/js/main.js").headers["Cache-Control"].startswith("max-age=0")


def test_a_page_is_compressed_unless_another_site_asks_for_it(browser):
    answers = {
        asker: browser.get("/", headers={"Accept-Encoding": "gzip", "Sec-Fetch-Site": asker})
        for asker in ("same-origin", "none", "same-site", "cross-site")
    }
    assert [one.get("Content-Encoding") for one in answers.values()] == ["gzip", "gzip", None, None]
    assert len(answers["none"].content) < len(answers["cross-site"].content) / 2
