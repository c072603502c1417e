"""Against MLflow's local store, and in the heavy tests a real `mlflow server` on loopback."""

import http.server
import json
import math
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from mlflow_server import mlflow_server
from ranks import free_port, on_ranks
from support import heavy, run

import ezpz
from ezpz.mlflow_plugin import ApiKeyHeaderProvider

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as process:
        yield process


@pytest.fixture(scope="module")
def local_store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/db"


def connect(uri, home):
    from mlflow import MlflowClient

    os.environ.update(MLFLOW_TRACKING_URI=uri, HOME=str(home))
    return MlflowClient(uri)


@pytest.fixture(params=["local", heavy("server")])
def client(request, tmp_path):
    if request.param == "server":
        return connect(request.getfixturevalue("server").uri, tmp_path)
    return connect(request.getfixturevalue("local_store"), tmp_path)


def only_run(client, experiment):
    (found,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return found


def train():
    rank = ezpz.setup_torch()
    history = ezpz.History(project_name="a.b", backends="mlflow,csv", config={"adam": {"lr": 0.1}})
    for step in range(300):
        history.update({"loss": step + rank, "acc@1 (%)": 1, "phase": "text"})
    history.finalize("out")


def test_two_ranks_log_one_run_beside_a_csv(client):
    on_ranks(2, train)
    found = only_run(client, "a-b")
    for key, offset in (("loss/local", 0), ("loss/mean", 0.5), ("loss/max", 1)):
        points = client.get_metric_history(found.info.run_id, key)
        assert sorted((p.step, p.value) for p in points) == [(n, n + offset) for n in range(300)]
    assert found.data.metrics["acc_1 ___/mean"] == 1 and "phase" not in found.data.metrics
    assert found.data.params == {"config.adam.lr": "0.1"} and found.info.status == "FINISHED"
    files = {file.path for file in client.list_artifacts(found.info.run_id)}
    assert {"report.md", "dataset_dataset.h5", "plots"} <= files
    assert Path("out/metrics.csv").read_text().count("\n") == 301


def job(steps, offset):
    history = ezpz.History(project_name="resumed", backends="mlflow", outdir="out")
    for step in steps:
        loss = math.nan if step == 70 else offset + step
        history.update({"step": step, "loss": loss, "a@1": 1, "a#1": 2})
    history.tracker.finish()


def test_a_resumed_run_keeps_the_axis_of_its_step_metric(client):
    for steps, offset in ((range(0, 60, 10), 0), (range(40, 80, 10), 1000)):
        on_ranks(1, job, steps, offset, env={"EZPZ_RUN_ID": "chain"})
    found = only_run(client, "resumed")
    points = client.get_metric_history(found.info.run_id, "loss")
    assert sorted(point.step for point in points) == [0, 10, 20, 30, 40, 40, 50, 50, 60, 70]
    assert all(point.value % 1000 == point.step for point in points if point.step != 70)
    last = found.data.metrics
    assert math.isnan(last["loss"]) and (last["a_1"], last["a_1_2"]) == (1, 2)


def test_a_crash_still_delivers_and_marks_the_run(client):
    code = """
import ezpz
run = ezpz.setup_mlflow("crash")
history = ezpz.History(backends="mlflow")
history.update({"loss": 2.0}, step=7)
assert history.tracker.mlflow_run.info.run_id == run.info.run_id
raise ValueError("on purpose")"""
    assert "on purpose" in run(sys.executable, "-c", code, status=1).stderr
    found = only_run(client, "crash")
    assert (found.data.metrics, found.info.status) == ({"loss": 2.0}, "FAILED")


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["frozen midway", "dead from the start"])
def test_a_server_that_does_not_answer_costs_nothing(server, how, tmp_path):
    connect(server.uri, tmp_path)
    freeze = f"history.tracker.mlflow_run; os.killpg({server.pid}, {signal.SIGSTOP:d})"
    code = f"""
import os, ezpz
history = ezpz.History(project_name="p", backends="mlflow", outdir="out")
{freeze if how == "frozen midway" else ""}
for step in range(500):
    history.update({{"loss": step}})
assert history.finalize("out", plot=False).sizes["draw"] == 500"""
    env = {"EZPZ_TRACKER_TIMEOUT": 4}
    if how == "dead from the start":
        env["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{free_port()}"
    try:
        assert "mlflow missed 500 updates" in run(sys.executable, "-c", code, env=env).stdout
    finally:
        os.killpg(server.pid, signal.SIGCONT)
    (kept,) = Path("out").glob("mlflow-missed-*.jsonl")
    lines = kept.read_text().splitlines()
    assert sorted(json.loads(line)["metrics"]["loss"] for line in lines) == list(range(500))


def test_settings_files_and_the_api_key(tmp_path):
    """MLflow's server ignores the header, so a stand-in records it."""
    requests = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["X-Api-Key"]))
            self.send_error(403)

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as stand_in:
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        Path(".amsc.env").write_text(
            f"MLFLOW_TRACKING_URI=http://127.0.0.1:{stand_in.server_port}\nAMSC_API_KEY=home\n"
        )
        Path(".env").write_bytes(b'\xef\xbb\xbfexport MLFLOW_EXPERIMENT_NAME="near" # mine\r\n')
        env = {"HOME": tmp_path, "AMSC_API_KEY": "shell", "MLFLOW_EXPERIMENT_NAME": "shell"}
        with Path(".env").open("a") as file:
            file.write("WORLD_SIZE=7\n")
        code = "import ezpz; assert ezpz.setup_mlflow() is None and ezpz.get_world_size() == 1"
        run(sys.executable, "-c", code, env=env)
        stand_in.shutdown()
    assert requests[0][0].endswith("experiment_name=near") and requests[0][1] == "shell"


def test_the_api_key_is_sent_only_for_ezpzs_tracker_and_never_beside_a_token(monkeypatch):
    os.environ["AM_SC_API_KEY"] = "key"
    provider = ApiKeyHeaderProvider()
    monkeypatch.setattr(ApiKeyHeaderProvider, "is_enabled", False)
    assert not provider.in_context()
    monkeypatch.setattr(ApiKeyHeaderProvider, "is_enabled", True)
    assert provider.in_context() and provider.request_headers() == {"X-Api-Key": "key"}
    os.environ["MLFLOW_TRACKING_TOKEN"] = "token"
    assert not provider.in_context()


def test_without_a_server_runs_go_to_a_local_store(tmp_path):
    code = """
import ezpz, mlflow
history = ezpz.History(project_name="p", backends="mlflow")
history.update({"loss": 2.0})
history.finalize("out", plot=False)
print(mlflow.get_run(history.tracker.mlflow_run.info.run_id).data.metrics)"""
    assert "{'loss': 2.0}" in run(sys.executable, "-c", code, env={"HOME": tmp_path}).stdout
    assert Path("mlflow.db").exists()
