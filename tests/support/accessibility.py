"""Checks a page with axe. Set SCREENSHOTS to a folder to save a picture of each page."""

import os
import re
import shutil
import subprocess

import pytest

from tests import ROOT

LOOKS = [("light", 1280), ("dark", 390)] + [("dark", 1280), ("light", 390)] * ("SCREENSHOTS" in os.environ)
AUDIT = """async () => {
    const { violations } = await axe.run({ iframes: false, resultTypes: ["violations"] });
    const serious = violations.filter(({ impact }) => ["serious", "critical"].includes(impact));
    return serious.map(({ id, nodes }) => `${id}: ${nodes[0].html.slice(0, 150)} ${nodes[0].failureSummary}`);
}"""


@pytest.fixture(scope="session")
def axe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("axe")
    for name in ("package.json", "package-lock.json", ".npmrc"):
        shutil.copy(ROOT / name, folder)
    npm = shutil.which("npm") or pytest.skip("needs npm on PATH")
    subprocess.run([npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder, check=True)
    return (folder / "node_modules/axe-core/axe.min.js").read_text()


def faults_of(page, axe, name):
    page.evaluate(axe)
    for scheme, width in LOOKS:
        page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
        page.set_viewport_size({"width": width, "height": 900})
        page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
        page.evaluate("document.getAnimations().forEach((one) => one.cancel())")
        is_too_wide = page.evaluate("document.documentElement.scrollWidth") > width
        yield from (
            f"{name}, {scheme}, {width}: {fault}" for fault in page.evaluate(AUDIT) + ["too wide"] * is_too_wide
        )
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{scheme}-{width}-{re.sub(r'[^a-z0-9]+', '_', name)}.png", full_page=True)
