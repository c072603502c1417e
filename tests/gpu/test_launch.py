"""The host half beside GPUs."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from gpus import DEVICE, GPU_FLAGS, GPUS, IMAGE_FLAGS, PYTHON, VENDOR, launch_python, needs_real
from support import ROOT, ezpz, heavy, run

from ezpz.cluster.gpus import detect_gpus
from ezpz.fabric import logs

SAY_DEVICE = "import ezpz; ezpz.setup_torch(); print('on', ezpz.get_torch_device())"
ONE_RANK_LEAVES = """
import time, ezpz, torch
rank = ezpz.setup_torch()
value = torch.ones(1, device=ezpz.get_torch_device())
torch.distributed.all_reduce(value)
if rank == 1:
    {}
torch.distributed.all_reduce(value)
value.item()
"""


@needs_real("files in /dev and /sys")
def test_the_kernels_files_show_the_gpus_that_torch_sees():
    found = detect_gpus(os.environ)
    assert (found.vendor, found.count) == (VENDOR, GPUS)
    assert found.driver or not torch.version.cuda


def test_a_launch_takes_every_gpu_and_records_them():
    result = ezpz("launch", *GPU_FLAGS, "--record", "run.json", PYTHON, "-c", SAY_DEVICE)
    assert result.stdout.count(f"on {DEVICE}\n") == GPUS
    assert f'"gpus_per_node": {GPUS}' in Path("run.json").read_text()


@pytest.mark.heavy
def test_gpu_none_stays_on_the_cpu():
    assert "on cpu\n" in run(*launch_python(1, "--gpu", "none"), "-c", SAY_DEVICE).stdout


@pytest.mark.heavy
def test_more_ranks_than_gpus_get_a_remedy():
    result = ezpz("launch", *GPU_FLAGS, "-np", GPUS + 1, PYTHON, "-c", SAY_DEVICE, status=1)
    assert "has no GPU of its own" in result.stderr.splitlines()[-1]


@pytest.mark.heavy
def test_doctor_reduces_on_the_gpus():
    result = ezpz("doctor", *IMAGE_FLAGS, "--nodes", "--json", status=None)
    print(result.stdout)
    checks = {check["name"]: check for check in json.loads(result.stdout)}
    assert f"{GPUS} x {getattr(torch, DEVICE).get_device_name(0)}" in checks["nodes"]["message"]
    assert checks["all_reduce"]["status"] == "ok"


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        ("raise ValueError('bad')", "ValueError: bad"),
        heavy("value.new_empty(1 << 40)", "out of memory"),
        heavy("value[value.long()].item()", "assert"),
    ],
)
def test_a_failed_rank_ends_one_that_waits_in_a_collective(mistake, error):
    result = run(*launch_python(2), "-c", ONE_RANK_LEAVES.format(mistake), status=None)
    print(result.stderr)
    last = result.stderr.splitlines()[-1]
    assert result.returncode and "rank 1" in last and error in last


@pytest.mark.heavy
def test_the_last_line_names_a_collective_that_timed_out():
    program = ONE_RANK_LEAVES.format("time.sleep(600)")
    result = run(*launch_python(2, "-x", "TORCH_DDP_TIMEOUT=15"), "-c", program, status=None)
    print(result.stderr)
    last = result.stderr.splitlines()[-1]
    assert result.returncode and "ALLREDUCE" in last and "waiting for another rank" in last


@pytest.mark.parametrize(
    ("ranks", "event", "finding"),
    [
        (2, "sleep", "The others wait for rank 1 on .*, which is idle"),
        heavy(3, "sleep", "The others wait for rank 1 on .*, which is idle"),
        # NCCL pairs the barrier with the others' next all-reduce, so the hang comes at the end.
        heavy(3, "barrier", "The others have ended, with fewer collectives than rank 1 on"),
        heavy(3, "lone_barrier --rank -1", "Only rank 1 on .* entered a barrier"),
    ],
)
def test_a_hang_is_put_down_to_its_rank_though_collectives_return_at_once(ranks, event, finding):
    program = [ROOT / "tests/pausing_training.py", "--device", DEVICE, "--event", *event.split()]
    env = {"STAND_IN_GPU_COUNT": ranks}
    errors = run(*launch_python(ranks, "--timeout", 10), *program, env=env, status=124).stderr
    assert re.search(finding, errors), errors
    assert "the odd one out is rank 1 on" in errors.splitlines()[-1]


def try_the_fabric():
    sharing = ["-x", "NCCL_NET=Socket", "-x", "NCCL_P2P_DISABLE=1", "-x", "NCCL_SHM_DISABLE=1"]
    source = Path(logs.__file__).with_name("probe.py").read_text()
    result = run(*launch_python(2, *sharing), "-c", source, 60)
    return logs.FabricProbeRun(result.stdout + result.stderr, "", False, 2, 2, 0, "today")


@pytest.mark.heavy
def test_the_fabrics_trial_measures_the_gpus_collectives():
    assert logs.judge_probe_run(try_the_fabric(), "tcp").proof.bandwidth > 0


@needs_real("log of NCCL's")
@pytest.mark.skipif(DEVICE != "cuda", reason="reads NCCL's log")
def test_the_fabrics_trial_reads_the_transport_from_the_real_librarys_log():
    assert "nccl used tcp, not cxi" in logs.judge_probe_run(try_the_fabric(), "cxi").reason
