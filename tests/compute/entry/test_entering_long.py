"""A real deadlock under torchrun, and real JupyterLab in Chromium."""

import json
import re
import sys

import httpx
from playwright.sync_api import expect

from tests.support.projects import write
from tests.support.site import POOLDECK, wait_until

DEADLOCK = """
    import time, torch, torch.distributed as dist

    class Stuck(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            time.sleep(600)

    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        next(iter(torch.utils.data.DataLoader(Stuck(), num_workers=1)))
    dist.all_reduce(torch.ones(1))
"""


def test_a_two_rank_deadlock_is_explained(lab, visit, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "train.py"]
    run = json.loads(lab.cli("submit", "--json", "--", *command, cwd=write(tmp_path, {"train.py": DEADLOCK})).stdout)
    lab.wait_for(run["id"], "running")
    summary = "Rank 1 waits in the data loader, rank 0 waits in all_reduce."
    wait_until(lambda: lab.cli("stack", run["number"]).stdout.startswith(summary), 90, pause=1)
    assert "__getitem__" in lab.cli("stack", run["number"], "--all").stdout

    page = visit(lab, f"/runs/{run['number']}/")
    page.get_by_role("button", name="Stacks").dblclick()
    expect(page.locator("#stack-summary")).to_have_text(summary)
    expect(page.locator(".stack-group").first).to_contain_text("train.py:")
    lab.post(f"runs/{run['id']}/cancel/")


def run_cell(page, code, result):
    page.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
    # JupyterLab drops what is typed before the file has loaded and the kernel has connected.
    expect(page.get_by_role("button", name="Python 3 (ipykernel) | Idle")).to_be_visible()
    page.locator(".jp-Notebook .cm-content").first.fill(code)
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-OutputArea-output").first).to_contain_text(result)


def test_a_notebook_from_the_button_runs_a_cell_under_its_own_origin(lab, chromium_browser):
    context = chromium_browser.new_context()
    page = context.new_page()
    page.goto(f"{lab.post('sign-in-links/')['url']}&next=/compute/pools/lab/")
    page.get_by_role("link", name="Notebook").click()
    page.get_by_role("button", name="Start").click()
    with context.expect_page() as opened:
        page.get_by_role("link", name="Open JupyterLab").click()
    notebook, run = opened.value, lab.newest_run()
    run_cell(notebook, "import os; open('kept.txt', 'w').write('x'); os.environ['POOLDECK_RUN_ID']", run["id"])

    host = f"nb-{run['id'].replace('-', '')}.localhost:{lab.port}"
    assert notebook.url.startswith(f"http://{host}/lab")
    assert [one["name"] for one in context.cookies(notebook.url)] == ["pooldeck_notebook"]
    cookie = f"pooldeck_notebook={context.cookies(notebook.url)[0]['value']}"

    def status(path, **headers):
        return httpx.get(f"{lab.url}{path}", headers={"Host": host, **headers}, trust_env=False).status_code

    assert (status("/api/kernels", Cookie=cookie), status("/healthz", Cookie=cookie)) == (200, 404)
    assert status("/api/kernels") == status("/api/kernels", Cookie=cookie, Origin=lab.url) == 403
    assert status("/api/kernels", Cookie=cookie, Host=f"nb-{'0' * 32}.localhost") == 403
    expect(page.locator("#entries")).to_contain_text("opened the notebook")

    lab.post(f"runs/{run['id']}/cancel/")
    lab.wait_for(run["id"], "cancelled")
    wait_until(
        lambda: (
            {"kept.txt", "Untitled.ipynb"}
            <= {one["name"] for one in lab.get(f"runs/{run['id']}/artifacts/")["results"]}
        )
    )
    context.close()


def test_a_notebook_through_the_command_is_warned_and_stopped_when_idle(lab, chromium_browser, tmp_path):
    write(tmp_path, {"mine.py": "WORD = 'uploaded'"})
    command = lab.spawn([*POOLDECK, "notebook", "--local-port", "0", "--no-browser", "--idle", "25s"], cwd=tmp_path)
    lab.wait_for_output(command, "JupyterLab: ")
    page, run = chromium_browser.new_page(), lab.newest_run()["id"]
    page.goto(re.search(r"JupyterLab: (\S+)", lab.output(command))[1])
    run_cell(page, "import mine; mine.WORD", "uploaded")
    page.keyboard.press("Control+s")
    wait_until(lambda: any("The notebook is idle" in one for one in lab.run(run)["warnings"]))
    assert lab.wait_for(run, "completed")["warnings"] == [
        "It stopped because it was idle. What you saved in it is under Files."
    ]
    assert "Untitled.ipynb" in [one["name"] for one in lab.get(f"runs/{run}/artifacts/")["results"]]
    assert command.wait(40) == 0
    page.close()
