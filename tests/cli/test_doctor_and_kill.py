import http.server
import json
import threading
from pathlib import Path

import pytest
from support import EZPZ, ezpz, is_running, refusal, started, written

from ezpz.doctor.launch_checks import check_nodes_alike

pytestmark = pytest.mark.slow

COUNTS_SIGNALS = "trap 'echo >>signals$RANK' TERM; "


def doctor(*flags, **options):
    checks = json.loads(ezpz("doctor", "--json", *flags, **options).stdout)
    assert all(list(check) == ["name", "status", "message", "remedy"] for check in checks)
    assert all(check["remedy"] for check in checks if check["status"] != "ok")
    return {check["name"]: check for check in checks}


def test_the_checks_include_the_originals():
    originals = {"mpi", "wandb", "torch", "hostfile", "scheduler"}
    assert doctor().keys() >= originals | {"launcher", "engine", "gpus", "staging", "mlflow"}


@pytest.mark.parametrize(
    ("flags", "env", "name"),
    [
        (["--hostfile", "lost"], {}, "hostfile"),
        (["--site", "nowhere"], {}, "site"),
        (["--launcher", "pals"], {}, "launcher"),
        (["--engine", "podman-hpc"], {}, "engine"),
        (["--image", "ezpz:xpu"], {}, "image"),
        ([], {"EZPZ_STAGE_DIR": "/etc/passwd"}, "staging"),
    ],
)
def test_an_error_has_a_remedy_and_fails(flags, env, name):
    assert doctor(*flags, env=env, status=1)[name]["status"] == "error"


def test_a_trackers_server_is_asked():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        uri = f"http://me:hush@127.0.0.1:{server.server_port}"
        env = {"MLFLOW_TRACKING_URI": uri, "no_proxy": "127.0.0.1"}
        assert doctor(env=env)["mlflow"]["status"] == "ok"
    check = doctor(env=env)["mlflow"]
    assert check["status"] == "warning" and "hush" not in str(check)


def test_the_node_that_differs_is_named():
    reports = {f"n{n}": {"facts": {"GPUs": "4 x A100"}, "link": 2e10} for n in range(1, 6)}
    assert [check.status for check in check_nodes_alike(reports)] == ["ok"]
    reports["n4"]["facts"]["GPUs"] = "3 x A100"
    (check,) = check_nodes_alike(reports)
    assert check.message == "n4: GPUs 3 x A100, where the others have 4 x A100"


def test_kill_ends_the_named_run_and_nothing_else(tmp_path):
    def script(name):
        return (
            f"{COUNTS_SIGNALS}echo $$ >{name}$RANK; while :; do sleep 0.1; done # {tmp_path}/{name}"
        )

    with (
        started(EZPZ, "launch", "-np", 2, "--retries", 9, "sh", "-c", script("run")) as job,
        started(EZPZ, "launch", "sh", "-c", script("other")) as other,
        started("sh", "-c", script("run-lookalike")) as lookalike,
    ):
        ranks = written("run0", "run1", "other0")[:2]
        assert f" {ranks[0]} " in ezpz("kill", f"{tmp_path}/run", "--dry-run").stdout
        assert all(map(is_running, ranks))
        ezpz("kill", f"{tmp_path}/run", "--grace", 1)
        assert job.wait(30) and not any(map(is_running, ranks))
        assert Path("signals1").read_text() == "\n"
        assert other.poll() is None and lookalike.poll() is None
    assert "No ezpz run" in ezpz("kill", f"{tmp_path}/none").stdout
    assert "choose TERM" in refusal("kill", "--signal", "STOP", status=2)
