"""The check in each rank, through real launches. Most have a stand-in for torch, which is quick."""

import socket
import sys
from pathlib import Path

import pytest
from stand_in_driver import STAND_IN_GPU, show_gpus
from support import ROOT, ezpz, heavy, run, write_program

pytestmark = pytest.mark.slow

PYTHON = sys.executable
TRAIN = "import torch; print('trains')"
# As in the real one, the driver reads the mask once, and does not survive a fork.
STAND_IN_TORCH = """
import os, types
__version__ = "0.stand-in"
version = types.SimpleNamespace(cuda=os.environ.get("BUILT_FOR", "13.0") or None)
def init():
    if os.environ.get("STARTED_BY", str(os.getpid())) != str(os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or os.environ["RANK"] == os.getenv("BROKEN"):
        raise RuntimeError("No CUDA GPUs are available")
    cuda.is_started = True
cuda = types.SimpleNamespace(init=init, is_started=False)
"""


@pytest.fixture
def stand_in_torch():
    show_gpus()
    Path("torch.py").write_text(STAND_IN_TORCH)


def launch(*words, **options):
    return ezpz("launch", "--gpu", "cuda", "--launcher", "local", *words, **options)


def test_a_rank_without_a_gpu_names_its_node_even_if_its_script_catches_everything(stand_in_torch):
    script = "try:\n import torch\nexcept BaseException: pass\nimport os; print(os.environ['RANK'])"
    result = launch("-np", 2, PYTHON, "-c", script, env={"BROKEN": 1}, status=69)
    last = result.stderr.splitlines()[-1]
    assert f"rank 1 on {socket.gethostname()} sees no NVIDIA GPU (No CUDA GPUs are" in last
    assert "--gpu none" in last and "1" not in result.stdout


def test_the_check_starts_no_driver_unless_the_program_has(stand_in_torch):
    say = "import torch; print(torch.cuda.is_started)"
    assert launch(PYTHON, "-c", say).stdout == "False\n"
    earlier = "import os; os.environ['STARTED_BY'] = str(os.getpid())"
    assert launch(PYTHON, "-c", f"{earlier}; {say}").stdout == "True\n"


def test_looking_for_torch_does_not_use_the_check_up(stand_in_torch):
    script = f"import importlib.util as u; u.find_spec('torch'); print(1); {TRAIN}"
    assert launch(PYTHON, "-c", script, env={"BROKEN": 0}, status=69).stdout == "1\n"


def test_helpers_may_run_on_the_cpu_and_the_rank_itself_may_not(stand_in_torch):
    hidden = ["env", "CUDA_VISIBLE_DEVICES=", PYTHON, "-c", TRAIN]
    child = f"import subprocess, torch; subprocess.run({hidden}, check=True)"
    assert launch(PYTHON, "-c", child).stdout == "trains\n"
    result = launch("sh", "-c", '"$@" && echo next', "sh", *hidden)
    assert result.stdout == "trains\nnext\n" and "runs on the CPU" in result.stderr
    assert launch("env", "TORCH_DEVICE=cpu", *hidden).stdout == "trains\n"
    assert "(CUDA_VISIBLE_DEVICES='')" in launch(*hidden, status=69).stderr.splitlines()[-1]
    launch("sh", "-c", '"$@" && echo next', "sh", *hidden[2:], env={"BROKEN": 0}, status=69)


def test_torchruns_workers_are_the_ranks(stand_in_torch):
    worker = f"['env', 'CUDA_VISIBLE_DEVICES=', {PYTHON!r}, '-c', {TRAIN!r}]"
    Path("torchrun").write_text(f"import subprocess, torch; exit(subprocess.call({worker}))")
    assert launch(PYTHON, "torchrun", status=69).stdout == ""


def test_gpus_of_no_known_vendor_are_required_too(stand_in_torch):
    line, env = ["launch", PYTHON, "-c", TRAIN], {"NGPU_PER_HOST": 1, "BROKEN": 0}
    assert "sees no" in ezpz(*line, env=env, status=69).stderr
    assert "built for the CPU" in ezpz(*line, env={**env, "BUILT_FOR": ""}, status=69).stderr


def test_a_gpu_images_python_finds_the_check_without_pythonpath(stand_in_torch):
    run(PYTHON, "-m", "venv", "--without-pip", "venv")
    (packages,) = Path("venv/lib").glob("*/site-packages")
    (packages / "hook.pth").symlink_to(ROOT / "ezpz/node/hook/ezpz-hook.pth")
    script = write_program(Path("run.sh").absolute(), f'PYTHONPATH=. venv/bin/python -c "{TRAIN}"')
    assert launch(script, env={"BROKEN": 0}, status=69).stdout == ""


def test_the_real_torch_for_the_cpu_is_refused():
    import torch

    if torch.version.cuda:
        pytest.skip("this torch is for GPUs")
    show_gpus()
    assert "is built for the CPU" in launch(PYTHON, "-c", TRAIN, status=69).stderr.splitlines()[-1]


def test_no_rank_is_checked_with_gpu_none(stand_in_torch):
    line = ["launch", "--gpu", "none", PYTHON, "-c", TRAIN]
    assert ezpz(*line, env={"BUILT_FOR": ""}).stdout == "trains\n"


def cuda_training(starter):
    """Return the command that trains with CUDA's real torch on two stand-in GPUs."""
    show_gpus()
    Path("train.py").write_text(
        "import os, torch\n"
        "os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['LOCAL_RANK']\n"
        "print(torch._C._cuda_getDeviceCount(), flush=True)\n"
        "torch.distributed.init_process_group('nccl' if torch.cuda.is_available() else 'gloo')\n"
        "torch.distributed.destroy_process_group()\n"
    )
    return [STAND_IN_GPU, "ezpz", "launch", "--gpu", "cuda", *starter.split(), "train.py"]


@pytest.mark.parametrize("starter", [heavy("python3"), heavy("python3 -m torch.distributed.run")])
def test_cudas_torch_still_heeds_a_mask_that_is_set_after_the_check(starter):
    assert run(*cuda_training(starter), timeout=900).stdout.split() == ["1", "1"]


@pytest.mark.parametrize("starter", ["python3", heavy("python3 -m torch.distributed.run")])
def test_cudas_torch_on_the_stand_in_gpu_with_one_broken_driver(starter):
    env = {"STAND_IN_GPU_BROKEN_RANK": 1}
    result = run(*cuda_training(starter), env=env, status=None, timeout=900)
    last = result.stderr.splitlines()[-1]
    assert result.returncode and f"rank 1 on {socket.gethostname()} sees no NVIDIA GPU" in last
    assert "(Error 803: " in last
