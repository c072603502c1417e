"""Commands that start ranks themselves, and so run once per node."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
}
_PREFIX = re.compile(r"python[\d.]*|env|time|uv|run|-[A-Za-z]|\w+=.*", re.DOTALL)
_CHOOSES_ACCELERATES_MODE = re.compile(
    r"--(multi.gpu|tpu|use.(fsdp|deepspeed|megatron.lm)|(config.file|mpirun.hostfile)(=.*)?)"
)


class Nested(NamedTuple):
    name: str
    options_at: int
    """Where its options begin in the command."""


def find_nested(command: Sequence[str]) -> Nested | None:
    for index, word in enumerate(command):
        name = word if "=" in word else word.rpartition("/")[2]
        if name in ("torchrun", "deepspeed"):
            return Nested(name, index + 1)
        if name == "accelerate" and command[index + 1 : index + 2] == ["launch"]:
            return Nested(name, index + 2)
        if name in _MODULES:
            return Nested(_MODULES[name], index + 1)
        if not _PREFIX.fullmatch(name):
            break
    return None


def rendezvous(
    name: str, nodes: int, per_node: int, node: int, address: str, port: str
) -> tuple[dict[str, str], list[str]]:
    """Return variables, and options to put before the user's, which win over both."""
    if name == "torchrun":
        settings = {"NNODES": nodes, "NPROC_PER_NODE": per_node, "NODE_RANK": node}
        where = {"MASTER_ADDR": address, "MASTER_PORT": port, "RDZV_ENDPOINT": f"{address}:{port}"}
        return {f"PET_{key}": str(value) for key, value in (settings | where).items()}, []
    if name == "deepspeed":
        return {}, [f"--master_port={port}"]
    return {}, [
        *(f"--num_machines={nodes}", f"--num_processes={nodes * per_node}"),
        *(f"--machine_rank={node}", f"--main_process_ip={address}", f"--main_process_port={port}"),
    ]


def with_workers(
    name: str, words: Sequence[str], ranks: int, env: Mapping[str, str | None]
) -> tuple[dict[str, str], list[str]]:
    """Return variables, and the words to follow the command's name, so that it starts every rank.

    With --cpu, or with one GPU per node, accelerate starts one process, which trains alone.
    """
    if name != "accelerate" or ranks == 1:
        return {}, list(words)
    ends = (n for n, word in enumerate(words) if word.endswith(".py") or word in ("-m", "--module"))
    options = list(words[: (script_at := next(ends, len(words)))])
    wants_one = re.search(r"--num.processes[= ]1( |$)", " ".join(options))
    if wants_one or any(map(_CHOOSES_ACCELERATES_MODE.fullmatch, options)):
        return {}, list(words)
    # Despite its name, --multi_gpu only hands over to torchrun. It excludes --cpu.
    if "--cpu" in options:
        options.remove("--cpu")
        return {"ACCELERATE_USE_CPU": "true"}, ["--multi_gpu", *options, *words[script_at:]]
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    is_configured = Path(home, "accelerate/default_config.yaml").expanduser().is_file()
    return {}, list(words) if is_configured else ["--multi_gpu", *words]
