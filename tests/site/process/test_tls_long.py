from tests.support import peers

FLOW = """
from metaflow import FlowSpec, step

class Secure(FlowSpec):
    @step
    def start(self):
        self.next(self.end)

    @step
    def end(self):
        pass

Secure()
"""


def test_other_trackers_and_metaflow_trust_the_server_in_a_task(tls_site):
    site = tls_site
    site.start_agent()
    variables = {name: value for name, value in peers.bare_variables(site).items() if name != "HOME"}
    for script in ("import wandb; wandb.init().log({'x': 1})", "import mlflow; mlflow.log_metric('x', 1)"):
        site.wait_for(run := site.submit(script, variables=variables), "completed")
        assert site.values(run, "x") == [(0, 1)]
    (work := site.folder / "work").mkdir()
    site.run_script(FLOW, "run", "--with", "pool", cwd=work, USER="ada")
    assert site.newest_run()["state"] == "completed"
