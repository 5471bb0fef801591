"""MLflow's real client, against Pooldeck and against MLflow's own server."""

import json
import sys

import httpx
import pytest

from tests.support import peers
from tests.support.services import free_port
from tests.support.site import wait_until

WRITE = """
    import pathlib, sys, mlflow, numpy as np
    from sklearn.linear_model import LinearRegression
    mlflow.set_experiment(name := sys.argv[1])
    mlflow.sklearn.autolog(log_models=False, silent=True)
    with mlflow.start_run(run_name="parent", tags={"team": "vision"}, description="Notes"):
        mlflow.log_params({"lr": 0.01, "layers": [1, 2]})
        for step in (0, 1, 5, 3):
            mlflow.log_metrics({"loss": 1 / (step + 1), "odd": float("nan")}, step)
        mlflow.log_dict({"a": 1}, "inner/a.json"), mlflow.log_text("", "empty.txt")
        mlflow.log_image(np.zeros((4, 4, 3), np.uint8), key="samples", step=2)
        for x in (1, 2):
            mlflow.log_table({"x": [x]}, "eval.json")
        with mlflow.start_run(run_name="child", nested=True):
            model = LinearRegression().fit([[0], [1]], [1, 3])
            place = {"name" if mlflow.__version__ > "3" else "artifact_path": "model"}
            mlflow.sklearn.log_model(model, **place, registered_model_name=name, pip_requirements=[])
    mlflow.MlflowClient().set_registered_model_alias(name, "champion", 1)
    try:
        with mlflow.start_run(run_name="broken"):
            mlflow.log_metric("loss", 9), mlflow.log_param("lr", 1), mlflow.log_param("lr", 2)
    except mlflow.MlflowException as error:
        assert error.error_code == "INVALID_PARAMETER_VALUE"
"""
READ = """
    import json, sys, mlflow
    client, name = mlflow.MlflowClient(), sys.argv[1]
    ids, found = [client.get_experiment_by_name(name).experiment_id], {}
    for run in client.search_runs(ids):
        key, data = run.info.run_id, run.data
        parent = client.get_parent_run(key)
        found[run.info.run_name] = {
            "status": run.info.status, "params": data.params, "metrics": data.metrics,
            "parent": parent and parent.info.run_name,
            "tags": [data.tags.get(one) for one in ("team", "mlflow.note.content", "estimator_name")],
            "history": sorted((one.step, one.value) for one in client.get_metric_history(key, "loss")),
            "files": [(f.path, f.file_size or 0) for at in (None, "inner") for f in client.list_artifacts(key, at)],
            "inputs": [one.dataset.digest for one in run.inputs.dataset_inputs],
        }
    for text in ("metrics.loss < 0.2", "params.lr = '0.01' AND tags.team LIKE 'vi%'", "status != 'FINISHED'", ""):
        found[text] = [one.info.run_name for one in client.search_runs(ids, text, order_by=["metrics.loss DESC"])]
    found["prediction"] = mlflow.sklearn.load_model(f"models:/{name}@champion").predict([[2]]).round(6).tolist()
    print(json.dumps(found, sort_keys=True))
"""


def read_back(site, name, variables):
    return next(line for line in site.run_script(READ, name, **variables).splitlines() if line.startswith("{"))


@pytest.fixture(scope="module")
def real(tracker):
    """Return the variables for MLflow's own server, which has the experiment "both"."""
    port, variables = free_port(), peers.bare_variables(tracker) | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    (folder := tracker.folder / "real").mkdir()
    options = ["--host", "127.0.0.1", "--port", port, "--workers", 1, "--backend-store-uri", "sqlite:///mlflow.db"]
    tracker.outputs.pop(tracker.spawn([sys.executable, "-m", "mlflow", "server", *options], cwd=folder, **variables))
    variables["MLFLOW_TRACKING_URI"] = url = f"http://127.0.0.1:{port}"

    def answers():
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    wait_until(answers, 120, 0.3)
    tracker.run_script(WRITE, "both", **variables)
    return variables, read_back(tracker, "both", variables)


def test_one_script_reads_back_the_same_values_from_both_servers(tracker, real, visit):
    output = tracker.run_script(WRITE, "both", **peers.variables(tracker))
    assert read_back(tracker, "both", peers.variables(tracker)) == real[1]
    runs = {run["name"]: tracker.run(run["id"]) for run in tracker.get("runs/", flow="both")["results"]}
    assert [runs[name]["state"] for name in ("parent", "child", "broken")] == ["completed", "completed", "failed"]
    assert runs["child"]["parent"] == runs["parent"]["id"] and runs["parent"]["tags"] == ["team:vision"]
    media = tracker.get(f"runs/{runs['parent']['id']}/media/")["results"]
    assert {(one["name"], one["kind"]) for one in media} == {("samples", "image"), ("eval", "table")}
    page = visit(tracker)
    page.goto(output.partition("View run parent at: ")[2].split()[0])
    page.wait_for_url(f"**/runs/{runs['parent']['number']}/")


@pytest.mark.parametrize("source", ["server", "database"])
def test_an_import_can_be_repeated_and_reads_back_the_same(tracker, real, source):
    tracker.post("projects/", name=source)
    place = real[0]["MLFLOW_TRACKING_URI"] if source == "server" else tracker.folder / "real/mlflow.db"
    reports = [
        tracker.cli("import", place, "--project", source, "--json", *flags, **real[0])
        for flags in (["--dry-run"], [], [])
    ]
    assert all(json.loads(one.stdout) == json.loads(reports[0].stdout) | {"left_out": {}} for one in reports), reports
    assert read_back(tracker, "both", peers.variables(tracker, project=source)) == real[1]


def test_the_old_client_works_and_its_folder_is_imported_after_a_move(tracker):
    old, local = peers.variables(tracker, peers.OLD), peers.bare_variables(tracker, peers.OLD)
    (folder := tracker.folder / "before").mkdir(), tracker.post("projects/", name="folder")
    tracker.run_script(WRITE, "old", **old), tracker.run_script(WRITE, "old", cwd=folder, **local)
    assert '"prediction": [5.0]' in (expected := read_back(tracker, "old", old))
    done = tracker.cli(
        "import",
        folder.rename(tracker.folder / "after") / "mlruns",
        "--project",
        "folder",
        **peers.bare_variables(tracker),
    )
    assert "Left out" not in done.stdout and not done.returncode, done
    assert read_back(tracker, "old", peers.variables(tracker, peers.OLD, "folder")) == expected


def test_native_runs_and_models_can_be_read(tracker):
    tracker.run_script(
        """
        import pathlib, mlflow
        with pooldeck.init("native", {"net": {"depth": 2}}, tags=["stage:late"]) as run:
            run.log({"loss": 0.5}, 3), pathlib.Path("w").write_text("1"), run.log_model("w", "plain", "best")
        text = "params.`net.depth` = '2' and tags.stage = 'late'"
        (found,) = mlflow.search_runs(None, text, experiment_names=["native"], output_format="list")
        assert found.data.metrics == {"loss": 0.5} and found.info.status == "FINISHED"
        assert pathlib.Path(mlflow.artifacts.download_artifacts("models:/plain@best"), "w").read_text() == "1"
        """,
        **peers.variables(tracker),
    )
