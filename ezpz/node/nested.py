"""Recognizes nested launchers (torchrun, Accelerate, DeepSpeed), which run once per node.

The hook copies this file to where any Python 3.9 may import it, so it imports nothing of ezpz.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

UNKNOWN_LAUNCHER = "command"
"""The name of a launcher that ezpz does not recognise, and knows of only from `--per-node`."""

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
}
_PREFIX = r"(?s)python[\d.]*|env|exec|nohup|time|uv|run|-[A-Za-z]|\w+=.*"
_ACCELERATE_MODES = r"--(multi.gpu|tpu|use.(fsdp|deepspeed|megatron.lm)|mpirun.hostfile.*)"
_SINGLE_NODE_OPTIONS = (
    r"(?<!\S)--(standalone|(nnodes|num.machines|num.processes)[= ]1(:1)?"
    r"|rdzv.endpoint[= ](localhost|127\.0\.0\.1)\S*)(?!\S)"
)


class NestedLauncher(NamedTuple):
    """A launcher in the user's command, such as torchrun, that starts a node's ranks itself."""

    name: str
    options_at: int | None
    """Where the launcher's options begin in the command, or None if a script calls it."""
    confined_by: str = ""
    """The user's option that keeps the launcher to one node, if there is one."""

    @property
    def one_node_warning(self) -> str:
        """The warning that an option of the user's makes torchrun or its like train on one node."""
        return (
            f"with `{self.confined_by}`, {self.name} trains alone on each node; "
            "drop that option, and ezpz joins the nodes into one world"
        )


class RendezvousSettings(NamedTuple):
    """The job's size, this node's index and the master's address, for torchrun or Accelerate."""

    nodes: int
    per_node: int
    node: int
    address: str
    port: str


def find_nested_launcher(command: Sequence[str]) -> NestedLauncher | None:
    """Return the torchrun, Accelerate or DeepSpeed that a command runs, if it runs one."""
    for index, word in enumerate(command):
        name = word if "=" in word else word.rpartition("/")[2]
        options_at = index + 1
        if name == "accelerate" and list(command[options_at : options_at + 1]) == ["launch"]:
            options_at += 1
        elif name in _MODULES:
            name = _MODULES[name]
        elif name not in ("torchrun", "deepspeed"):
            if re.fullmatch(_PREFIX, name):
                continue
            return None
        options = " ".join(nested_launcher_options(command[options_at:]))
        confining = re.search(_SINGLE_NODE_OPTIONS, options)
        return NestedLauncher(name, options_at, confining[0] if confining else "")
    return None


def nested_launcher_options(words: Sequence[str]) -> list[str]:
    """Return the options of torchrun or its like: the arguments before its script or module."""
    for number, word in enumerate(words):
        if word.endswith(".py") or word in ("-m", "--module"):
            return list(words[:number])
    return list(words)


def torchrun_variables(world: RendezvousSettings) -> dict[str, str]:
    """Return the variables that tell torchrun of the other nodes. Its options win over them."""
    return {
        "PET_NNODES": str(world.nodes),
        "PET_NPROC_PER_NODE": str(world.per_node),
        "PET_NODE_RANK": str(world.node),
        "PET_MASTER_ADDR": world.address,
        "PET_MASTER_PORT": world.port,
        "PET_RDZV_ENDPOINT": f"{world.address}:{world.port}",
    }


def add_rendezvous_options(
    name: str, words: Sequence[str], world: RendezvousSettings, env: Mapping[str, str | None]
) -> tuple[dict[str, str], list[str]]:
    """Return rendezvous variables and options for Accelerate or DeepSpeed. The user's own win."""
    if name == "torchrun":
        return {}, list(words)
    if name == "deepspeed":
        return {}, [f"--master_port={world.port}", *words]
    ranks = world.nodes * world.per_node
    variables, words = force_accelerate_workers(words, env) if ranks > 1 else ({}, list(words))
    return variables, [
        f"--num_machines={world.nodes}",
        f"--num_processes={ranks}",
        f"--machine_rank={world.node}",
        f"--main_process_ip={world.address}",
        f"--main_process_port={world.port}",
        *words,
    ]


def force_accelerate_workers(
    words: Sequence[str], env: Mapping[str, str | None]
) -> tuple[dict[str, str], list[str]]:
    """Return variables and arguments with which Accelerate starts a process for every rank.

    With --cpu, one GPU per node or a configuration that is not distributed, it would start one
    process, which trains alone. Despite its name, --multi_gpu only hands over to torchrun.
    """
    options = nested_launcher_options(words)
    rest = words[len(options) :]
    wants_one = re.search(r"--num.processes[= ]1( |$)", " ".join(options))
    if wants_one or any(re.fullmatch(_ACCELERATE_MODES, word) for word in options):
        return {}, list(words)
    if "--cpu" in options:  # Accelerate refuses it together with --multi_gpu.
        options.remove("--cpu")
        return {"ACCELERATE_USE_CPU": "true"}, ["--multi_gpu", *options, *rest]
    configuration = _read_configuration(options, env)
    kind = re.search(r"""distributed_type['"]?\s*:\s*['"]?(\w+)""", configuration)
    if kind and kind[1].upper() not in ("NO", "MULTI_CPU"):
        return {}, list(words)
    on_cpu = re.search(r"""use_cpu['"]?\s*:\s*true|MULTI_CPU""", configuration, re.IGNORECASE)
    return {"ACCELERATE_USE_CPU": "true"} if on_cpu else {}, ["--multi_gpu", *words]


def _read_configuration(options: Sequence[str], env: Mapping[str, str | None]) -> str:
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    path = Path(home, "accelerate/default_config.yaml").expanduser()
    for option, following in zip(options, [*options[1:], ""]):  # noqa: B905 (Python 3.9)
        if re.match(r"--config.file", option):
            path = Path(option.partition("=")[2] or following)
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return re.sub(r"#.*", "", file.read(1 << 20))
    except OSError:  # Accelerate says what is wrong with it.
        return ""
