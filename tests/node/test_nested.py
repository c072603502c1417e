"""torchrun and Accelerate as the command, or in its script."""

import subprocess
import sys
from pathlib import Path

import pytest

from ezpz.control.messages import PrepareJob
from ezpz.launch.prepare import find_launcher_in_script
from ezpz.launch.request import LaunchRequest
from ezpz.node import hook
from ezpz.node.nested import (
    RendezvousSettings,
    add_rendezvous_options,
    find_nested_launcher,
    force_accelerate_workers,
)
from ezpz.node.nested_launch import multinode_command

HOME = {"HF_HOME": "."}
WORLD = (
    "--num_machines=2 --num_processes=8 --machine_rank=1 --main_process_ip=n1 "
    "--main_process_port=29400"
)


def test_accelerate_gets_its_world_before_the_users_options():
    assert find_nested_launcher(["accelerate", "launch", "--cpu", "x.py"]).options_at == 2
    _, words = add_rendezvous_options(
        "accelerate", ["--use_fsdp"], RendezvousSettings(2, 4, 1, "n1", "29400"), HOME
    )
    assert " ".join(words) == f"{WORLD} --use_fsdp"
    _, words = add_rendezvous_options(
        "accelerate", ["x.py"], RendezvousSettings(1, 1, 0, "n1", "29400"), HOME
    )
    assert "--multi_gpu" not in words


@pytest.mark.parametrize(
    ("given", "started", "on_cpu"),
    [
        ("x.py --cpu", "--multi_gpu x.py --cpu", False),
        ("--cpu -m x --use_fsdp", "--multi_gpu -m x --use_fsdp", True),
        ("--use_fsdp x.py", "--use_fsdp x.py", False),
        ("--num_processes 1 x.py", "--num_processes 1 x.py", False),
    ],
)
def test_accelerate_starts_workers_unless_its_user_chose_how(given, started, on_cpu):
    variables, words = force_accelerate_workers(given.split(), HOME)
    assert words == started.split() and ("ACCELERATE_USE_CPU" in variables) == on_cpu


@pytest.mark.parametrize("given", ["--config_file=a.yaml", "--config-file a.yaml", ""])
@pytest.mark.parametrize(
    ("text", "needs_flag", "on_cpu"),
    [
        ("# distributed_type: FSDP\r\ndistributed_type: 'NO'\r\nuse_cpu: false", True, False),
        ('{"distributed_type": "MULTI_CPU", "num_machines": 1}', True, True),
        ("distributed_type: DEEPSPEED\nnum_machines: 1", False, False),
    ],
)
def test_a_configuration_for_one_process_still_starts_every_rank(given, text, needs_flag, on_cpu):
    Path("accelerate").mkdir()
    Path("a.yaml" if given else "accelerate/default_config.yaml").write_text(text)
    variables, words = force_accelerate_workers([*given.split(), "x.py"], HOME)
    assert ("--multi_gpu" in words, "ACCELERATE_USE_CPU" in variables) == (needs_flag, on_cpu)


@pytest.mark.parametrize(
    ("script", "name", "confined_by"),
    [
        ("set -e\ntorchrun --nproc_per_node=4 \\\n  train.py 2>&1 | tee log", "torchrun", ""),
        ('cd "$HOME" && A=1 exec accelerate launch x.py --nnodes=1\r\n', "accelerate", ""),
        ("python -m torch.distributed.run --standalone x.py", "torchrun", "--standalone"),
        ("accelerate launch --num_machines 1 x.py", "accelerate", "--num_machines 1"),
        ("torchrun --nnodes=16 x.py", "torchrun", ""),
        ("# torchrun x.py\necho torchrun\npython x.py", None, None),
        ("if [ -e a ]; then\n  torchrun x.py\nfi", None, None),
        ("cd a; [ -e b ] && torchrun x.py", None, None),
        ("torchrun --nnodes $WORLD_SIZE --node_rank ${RANK} x.py", None, None),
    ],
)
def test_what_a_script_is_sure_to_call(script, name, confined_by):
    Path("run.sh").write_text(f"#!/usr/bin/env bash\n{script}")
    for command in (["bash", "-e", "run.sh", "-c"], ["./run.sh"], ["/bin/sh", "-ec", script]):
        assert find_launcher_in_script(command) == (name and (name, None, confined_by))
    assert (
        find_launcher_in_script(["python3", "run.sh"])
        is find_launcher_in_script(["bash", "absent.sh"])
        is None
    )


@pytest.mark.parametrize(
    ("line", "once_per_node", "name"),
    [
        ("uv run --no-sync torchrun x.py", None, None),
        ("uv run --no-sync torchrun x.py", True, "command"),
        ("torchrun x.py", True, "torchrun"),
        ("torchrun x.py", False, None),
    ],
)
def test_the_user_overrules_the_guess(line, once_per_node, name):
    found = LaunchRequest(line.split(), once_per_node=once_per_node).nested_launcher(None)
    assert (found and found.name) == name


@pytest.mark.slow
def test_the_hook_gives_a_program_that_calls_accelerates_parser_its_world(tmp_path):
    program = """
from accelerate.commands.launch import launch_command_parser
given = launch_command_parser().parse_args(["--main_process_port", "7", "x.py", "--lr", "1"])
print(given.num_machines, given.machine_rank, given.main_process_port, given.training_script_args)
"""
    hooks = hook.install_sitecustomize_hook(tmp_path, False)
    env = {"PYTHONPATH": hooks, hook.WORLD_VARIABLE: "2 4 1 n1 29400"}
    said = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert said == "2 1 7 ['--lr', '1']\n"


def test_the_hook_gives_a_scripts_accelerate_its_world(tmp_path):
    Path("accelerate").write_text("import sys; print(*sys.argv[1:])")
    env = {
        "PYTHONPATH": hook.install_sitecustomize_hook(tmp_path, False),
        hook.WORLD_VARIABLE: "2 4 1 n1 29400",
    }
    argv = [sys.executable, "accelerate", "launch", "--use_fsdp", "x.py"]
    assert subprocess.check_output(argv, env=env, text=True) == f"launch {WORLD} --use_fsdp x.py\n"


def test_a_scripts_launcher_gets_the_world_in_variables_and_the_users_own_win():
    job = PrepareJob(*[None] * 15)._replace(nodes=2, per_node=4, nested=("torchrun", None, ""))
    env = {"MASTER_ADDR": "n1", "MASTER_PORT": "29400", "PET_NPROC_PER_NODE": "1"}
    variables, command = multinode_command(job, 1, ["./run.sh"], env)
    assert command == ["./run.sh"] and variables[hook.WORLD_VARIABLE] == "2 4 1 n1 29400"
    assert variables["PET_NNODES"] == "2" and "PET_NPROC_PER_NODE" not in variables
    job = job._replace(nested=("deepspeed", 1, ""))
    command = ["deepspeed", "--master_port=29400", "x.py"]
    assert multinode_command(job, 1, ["deepspeed", "x.py"], env) == ({}, command)
