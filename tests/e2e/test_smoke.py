"""`ezpz smoke`."""

import socket
from pathlib import Path

import pytest
from support import ezpz, refusal

GIVEN = ["smoke", "--image", "ezpz:cpu"]
TRACKED = """
import ezpz
ezpz.setup_torch()
ezpz.setup_wandb("project", mode="online")
history = ezpz.History(backends="wandb,mlflow")
history.update({"loss": 1.0})
history.tracker.finish()
ezpz.cleanup()
"""


def test_the_status_is_the_failed_ranks_and_a_job_around_it_is_ignored(image):
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[1-9]", "EZPZ_IMAGE": "other:gpu"}
    script = "echo $WORLD_SIZE $EZPZ_SMOKE; [ $RANK = 0 ] && exec sleep 6031; exit 7"
    assert "2 1\n" in ezpz(*GIVEN, "sh", "-c", script, env=job, status=7).stdout
    assert "unknown option --steps" in refusal(*GIVEN, "--steps=3", "--", "true", status=2)


def test_the_time_limit_ends_a_script_that_keeps_printing(image):
    Path("train.py").write_text("import time\nwhile True:\n    print(1); time.sleep(0.1)")
    error = ezpz(*GIVEN, "--time-limit", 8, "python3", "train.py", status=124).stderr
    assert 'train.py", line 3' in error and "no end after 8 s" in error.splitlines()[-1]


@pytest.mark.heavy
def test_no_tracker_reaches_its_server(image):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        Path(".env").write_text(f"MLFLOW_TRACKING_URI={url}")
        env = {"WANDB_MODE": "online", "WANDB_BASE_URL": url, "WANDB_API_KEY": "k" * 40}
        ezpz(*GIVEN, "python3", "-c", TRACKED, env=env | {"MLFLOW_TRACKING_URI": url})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert list(Path().glob("wandb/offline-run-*")) and list(Path().glob("mlruns/*/*/metrics/loss"))


@pytest.mark.heavy
def test_a_project_for_a_gpu_is_tried_on_the_cpu_with_its_locked_versions(second_home, base_flags):
    Path("ezpz.toml").write_text('name = "paper"\nvendor = "cuda"\npackages = ["einops==0.8.0"]')
    assert "run `ezpz lock`" in refusal("smoke", "true")
    ezpz("lock")
    Path("ezpz.toml").write_text('name = "paper"\nvendor = "cuda"\npackages = ["einops"]')
    ezpz("lock")
    lock = Path("ezpz.lock").read_text()
    code = "from importlib.metadata import version as v; print(v('einops'), v('torch'))"
    result = ezpz("smoke", "--image=./", *base_flags, "python3", "-c", code, timeout=500)
    assert result.stdout == "0.8.0 2.13.0+cpu\n" * 2 and Path("ezpz.lock").read_text() == lock
