"""How jobs start on real nodes, and what their own commands start."""

import shutil
import sys
from pathlib import Path

import pytest
from support import BIN, EZPZ, TRAINEE, run, unpack_first_release, write_program

from ezpz.cluster.allocation import Allocation, find_launcher
from ezpz.store import Store


@pytest.mark.every_launcher
def test_a_launch_that_stages_its_image_starts_the_launcher_once(job, launcher, small_image):
    real = find_launcher(Allocation({"n1": 1}, "slurm"), ["n1"], launcher).program
    counted = '[ "$1" = --version ] || echo >>starts'
    write_program(Path("bin", Path(real).name), f'{counted}\nexec {real} "$@"')
    line = ["sh", "-c", 'PATH=$PWD/bin:$PATH exec "$@"', "sh", EZPZ, "launch", "-ppn", 2]
    line += ["--launcher", launcher, "--image", f"{small_image}.sif", "hostname"]
    env = {"EZPZ_STAGE_DIR": f"/tmp/once-{launcher}"}
    result = run(*job("slurm" if launcher == "srun" else "pbs", 3), *line, env=env)
    assert "copied to 3 of 3 nodes" in result.stderr and len(result.stdout.split()) == 6
    assert Path("starts").read_text() == "\n"


def test_a_node_where_another_user_took_the_private_folder(job, on_node, small_image):
    take = f"mv /tmp/ezpz-0 /tmp/kept; mkdir /tmp/ezpz-0 && chown {TRAINEE} /tmp/ezpz-0"
    line = [EZPZ, "launch", "--image", f"{small_image}.sif", "-ppn", 2, "hostname"]
    try:
        for node in ("n1", "n2"):
            run(*on_node(node), "sh", "-c", take)
        assert sorted(run(*job("pbs"), *line).stdout.split()) == ["n1", "n1", "n2", "n2"]
        assert run(*on_node("n2"), "ls", "/tmp/ezpz-0").stdout == ""
    finally:
        for node in ("n1", "n2"):
            run(*on_node(node), "sh", "-c", "rm -r /tmp/ezpz-0*; mv /tmp/kept /tmp/ezpz-0; true")


def test_srun_before_ezpz_is_refused_unless_it_starts_one_task(job):
    launch = [EZPZ, "launch", "sh", "-c", "echo ran"]
    refused = run(*job("slurm"), "srun", "-n2", *launch, status=1)
    assert refused.stdout == "" and "drop `srun`" in refused.stderr
    assert run(*job("slurm"), "srun", "-N1", "-n1", *launch).stdout == "ran\n" * 2


@pytest.mark.heavy
def test_a_heterogeneous_job_is_refused_by_name(on_node):
    result = run(*on_node("n1"), "salloc", "-N1", ":", "-N1", EZPZ, "launch", "true", status=None)
    assert "heterogeneous" in result.stderr and "not supported" in result.stderr


def test_a_debugger_on_another_node_gets_the_keyboard_after_the_first_node_has_ended(job):
    Path("train.py").write_text(
        """import os, socket
if os.environ["RANK"] == "3":
    import ezpz
    ezpz.breakpoint(rank=3)
    print("went on")"""
    )
    line = [EZPZ, "launch", "--image", "ezpz:cpu", "-ppn", 2, "python3", "train.py"]
    output = run(*job("slurm"), *line, input="p socket.gethostname()\ncontinue\n").stdout
    assert "(Pdb) 'n2'\n" in output and output.endswith("went on\n")


def test_a_script_that_calls_torchrun_makes_one_world(job):
    Path("train.py").write_text(
        "import os; os.write(1, '{RANK} of {WORLD_SIZE}\\n'.format(**os.environ).encode())"
    )
    Path("run.sh").write_text(f"set -e\n{BIN}/torchrun \\\n  train.py\n")
    output = run(*job("slurm"), EZPZ, "launch", "-ppn", 2, "bash", "run.sh").stdout
    assert sorted(output.splitlines()) == [f"{rank} of 4" for rank in range(4)]


def test_an_unforeseen_torchrun_is_stopped_and_its_remedy_makes_one_world(job):
    Path("train.py").write_text(
        "import torch.distributed as d; d.init_process_group('gloo'); print(d.get_world_size())"
    )
    Path("run.sh").write_text(f"if true; then\n  {BIN}/torchrun train.py\nfi")
    line = [*job("slurm"), EZPZ, "launch"]
    last = run(*line, "bash", "run.sh", status=1).stderr.splitlines()[-1]
    assert "the ranks on n[1-2] form separate worlds" in last and "--per-node" in last
    assert run(*line, "--per-node", "bash", "run.sh").stdout.split() == ["2", "2"]


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_an_image_that_the_first_release_built_still_trains(job, second_home, base_flags, shared):
    old = shared / "release"
    unpack_first_release(old)
    build = [sys.executable, "-m", "ezpz", "image", "build", "cpu", *base_flags]
    run(*build, cwd=old, timeout=1500)
    shutil.copy(Store().resolve("ezpz:cpu").path, "old.sif")
    env = {"EZPZ_HOME": Path("home").absolute(), "EZPZ_STAGE_DIR": "/tmp/old"}
    is_old = "import ezpz._node"  # Later releases have no such module.
    run(*job("slurm"), EZPZ, "launch", "--image", "old.sif", "python3", "-c", is_old, env=env)
    run(*job("slurm"), EZPZ, "test", "--image", "old.sif", "-ppn", 2, env=env, timeout=600)
