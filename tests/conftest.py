import os
import re
import signal

import pytest

_OUTSIDE = re.compile(
    r"SLURM|PBS|PALS|PMI|OMPI|EZPZ_(?!BASE)|WANDB|MLFLOW|AMSC|MASTER_|LOCAL_|WB_|TORCH_|NGPU|LOG_"
    r"|(RANK|WORLD_SIZE|HOSTFILE|CPU_BIND|NERSC_HOST|LMOD_SYSTEM_NAME|OMP_NUM_THREADS|PYTHONPATH)$"
)


def pytest_configure():
    # In a background job it is ignored, and the programs under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in list(filter(_OUTSIDE.match, os.environ)):
        del os.environ[name]
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_SILENT="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        DO_NOT_TRACK="true",
        # With no configuration, Slurm's commands would look for a controller in DNS.
        SLURM_CONF=os.devnull,
    )


@pytest.fixture(autouse=True)
def sandbox(request, tmp_path, monkeypatch):
    """Every test starts in an empty folder, with an empty store and no GPU."""
    saved = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ezpz.utils.run_identity._own_run_id", None)
    monkeypatch.setattr("ezpz.utils.run_identity._resumed_save_time", None)
    os.environ["EZPZ_HOME"] = str(tmp_path / "ezpz-home")
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path / ".config")
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(tmp_path / ".wandb-state")
    if not request.node.get_closest_marker("gpu"):
        os.environ.update(TORCH_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", ZE_AFFINITY_MASK="")
    yield
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(saved)
