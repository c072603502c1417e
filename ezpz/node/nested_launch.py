"""Joins the nodes into one world when torchrun, Accelerate or DeepSpeed starts the ranks."""

import itertools
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ezpz.common import processes
from ezpz.control.channel import ControlClient
from ezpz.control.messages import NodeWarning, PrepareJob
from ezpz.node import hook, nested

# A nested launcher takes longer than the first interval to import torch.
_FIRST_POLL_SECONDS, _FIRST_POLLS, _LATER_POLL_SECONDS = 0.5, 120, 30


def multinode_command(
    job: PrepareJob, node: int, command: list[str], env: Mapping[str, str | None]
) -> tuple[dict[str, str], list[str]]:
    """Return variables and a command with which the user's torchrun or its like spans all nodes."""
    assert job.nested
    name, options_at, _ = job.nested
    address, port = str(env["MASTER_ADDR"]), str(env["MASTER_PORT"])
    world = nested.RendezvousSettings(job.nodes, job.per_node, node, address, port)
    variables = {}
    if name == "torchrun" or options_at is None:
        defaults = nested.torchrun_variables(world)
        variables = {key: value for key, value in defaults.items() if env.get(key) is None}
    if options_at is None:  # A script calls the launcher, so the hook must add the options.
        return variables | {hook.WORLD_VARIABLE: " ".join(map(str, world))}, command
    more, words = nested.add_rendezvous_options(name, command[options_at:], world, env)
    return variables | more, [*command[:options_at], *words]


def warn_if_nodes_train_alone(folder: Path, client: ControlClient) -> None:
    """Watch the ranks, and warn once if they start a torchrun or Accelerate that trains alone."""
    for polls in itertools.count():
        time.sleep(_FIRST_POLL_SECONDS if polls < _FIRST_POLLS else _LATER_POLL_SECONDS)
        for pid in processes.process_tree((), processes.run_env_marker(folder)):
            entries = processes.read_procfs_list(pid, "environ")
            env = dict(entry.partition("=")[::2] for entry in entries)
            warning = train_alone_warning(processes.read_procfs_list(pid, "cmdline"), env, folder)
            if env and warning:
                client.send(NodeWarning(warning))
                return


def train_alone_warning(command: Sequence[str], env: Mapping[str, str], folder: Path) -> str | None:
    """Return a warning if a process is a torchrun or Accelerate that knows of no other node."""
    launcher = nested.find_nested_launcher(command)
    if not launcher or launcher.name == "deepspeed":
        return None
    if launcher.confined_by:
        return launcher.one_node_warning
    if launcher.name == "torchrun":
        is_told = "PET_NNODES" in env
    else:
        has_hook = str(hook.py_hook_folder(folder)) in env.get("PYTHONPATH", "").split(":")
        is_told = has_hook and hook.WORLD_VARIABLE in env
    options = " ".join(nested.nested_launcher_options(command[launcher.options_at :]))
    if is_told or re.search(r"--(nnodes|num.machines)", options):
        return None
    return (
        f"the command started {launcher.name}, which knows of no other node, so each may train "
        f"alone; put the {launcher.name} line itself after `--`"
    )
