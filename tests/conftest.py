"""Keeps the caller's environment out of the tests, and orders them for parallel workers."""

import functools
import os
import re
import signal
from pathlib import Path

import pytest

_OUTSIDE = re.compile(
    r"SLURM|PBS|PALS|PMI|OMPI|EZPZ_(?!BASE)|WANDB|MLFLOW|AMSC|MASTER_|LOCAL_|WB_|TORCH_|NGPU|LOG_"
    r"|(RANK|WORLD_SIZE|HOSTFILE|CPU_BIND|NERSC_HOST|LMOD_SYSTEM_NAME|OMP_NUM_THREADS|PYTHONPATH)$"
)

# The order in which parallel workers take the tests; whatever is not listed comes last. The first
# worker builds the image, while the others run the long tests that do not need it. Short tests at
# the end let all workers finish together.
_LONGEST_FIRST = (
    "e2e/test_build.py",
    "conformance",
    "distributed",
    "checkpoint",
    "submit",
    "launch",
    "history",
    "e2e/test_yeet.py",
    "e2e/test_engines.py",
    "e2e/test_slurm.py",
    "e2e/test_long_runs.py",
    "e2e/test_source_builds.py",
    "e2e/test_failures.py",
    "e2e",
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


def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):  # pytest-xdist sets it in its workers.
        return
    paths = [Path(__file__).parent / name for name in _LONGEST_FIRST]

    @functools.cache
    def position(file):
        matches = (index for index, path in enumerate(paths) if file.is_relative_to(path))
        return next(matches, len(paths))

    items.sort(key=lambda item: position(item.path))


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
