"""Commands that start ranks themselves, and so run once per node.

`hook` copies this file to where any Python 3.9 may import it, so it imports nothing of ezpz.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
}
_PREFIX = r"(?s)python[\d.]*|env|exec|nohup|time|uv|run|-[A-Za-z]|\w+=.*"
_CHOOSES_ACCELERATES_MODE = r"--(multi.gpu|tpu|use.(fsdp|deepspeed|megatron.lm)|mpirun.hostfile.*)"
_CONFINES = (
    r"(?<!\S)--(standalone|(nnodes|num.machines|num.processes)[= ]1(:1)?"
    r"|rdzv.endpoint[= ](localhost|127\.0\.0\.1)\S*)(?!\S)"
)


class NestedLauncher(NamedTuple):
    name: str
    options_at: int | None
    """Where its options begin in the command. None if a script calls it."""
    confined_by: str = ""
    """The user's option that keeps it to one node."""

    @property
    def warning(self) -> str:
        return (
            f"with `{self.confined_by}`, {self.name} trains alone on each node; "
            "drop that option, and ezpz joins the nodes into one world"
        )


class World(NamedTuple):
    nodes: int
    per_node: int
    node: int
    address: str
    port: str


def find_nested_launcher(command: Sequence[str]) -> NestedLauncher | None:
    for index, word in enumerate(command):
        name, options_at = word if "=" in word else word.rpartition("/")[2], index + 1
        if name == "accelerate" and list(command[options_at : options_at + 1]) == ["launch"]:
            options_at += 1
        elif name in _MODULES:
            name = _MODULES[name]
        elif name not in ("torchrun", "deepspeed"):
            if re.fullmatch(_PREFIX, name):
                continue
            return None
        confining = re.search(_CONFINES, " ".join(options_of(command[options_at:])))
        return NestedLauncher(name, options_at, confining[0] if confining else "")
    return None


def options_of(words: Sequence[str]) -> list[str]:
    """Return the words before the script or module."""
    for number, word in enumerate(words):
        if word.endswith(".py") or word in ("-m", "--module"):
            return list(words[:number])
    return list(words)


def torchrun_variables(world: World) -> dict[str, str]:
    """torchrun's own options win over these."""
    return {
        "PET_NNODES": str(world.nodes),
        "PET_NPROC_PER_NODE": str(world.per_node),
        "PET_NODE_RANK": str(world.node),
        "PET_MASTER_ADDR": world.address,
        "PET_MASTER_PORT": world.port,
        "PET_RDZV_ENDPOINT": f"{world.address}:{world.port}",
    }


def with_world(
    name: str, words: Sequence[str], world: World, env: Mapping[str, str | None]
) -> tuple[dict[str, str], list[str]]:
    """Return variables, and the words to follow the command's name. The user's win."""
    if name == "torchrun":
        return {}, list(words)
    if name == "deepspeed":
        return {}, [f"--master_port={world.port}", *words]
    ranks = world.nodes * world.per_node
    variables, words = with_workers(words, env) if ranks > 1 else ({}, list(words))
    return variables, [
        f"--num_machines={world.nodes}",
        f"--num_processes={ranks}",
        f"--machine_rank={world.node}",
        f"--main_process_ip={world.address}",
        f"--main_process_port={world.port}",
        *words,
    ]


def with_workers(
    words: Sequence[str], env: Mapping[str, str | None]
) -> tuple[dict[str, str], list[str]]:
    """Return variables and words with which Accelerate starts every rank.

    With --cpu, one GPU per node or a configuration that is not distributed, it starts one process,
    which trains alone. Despite its name, --multi_gpu only hands over to torchrun.
    """
    options = options_of(words)
    rest = words[len(options) :]
    wants_one = re.search(r"--num.processes[= ]1( |$)", " ".join(options))
    if wants_one or any(re.fullmatch(_CHOOSES_ACCELERATES_MODE, word) for word in options):
        return {}, list(words)
    if "--cpu" in options:  # It excludes --multi_gpu.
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
