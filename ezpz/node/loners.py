"""Warns of a torchrun or Accelerate that a rank started and that knows nothing of other nodes."""

import itertools
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ezpz.common import processes
from ezpz.control.link import Link
from ezpz.control.messages import Warn
from ezpz.node import hook, marker_of
from ezpz.node.nested import find_nested, options_of

# Either takes longer than this to import torch.
_FIRST_LOOK_SECONDS = 0.5
_FIRST_LOOKS = 120
_LATER_LOOK_SECONDS = 30


def watch_for_loners(folder: Path, link: Link) -> None:
    for looks in itertools.count():
        time.sleep(_FIRST_LOOK_SECONDS if looks < _FIRST_LOOKS else _LATER_LOOK_SECONDS)
        for pid in processes.process_family((), marker_of(folder)):
            entries = processes.read_proc_list(pid, "environ")
            env = dict(entry.partition("=")[::2] for entry in entries)
            if env and (why := why_alone(processes.read_proc_list(pid, "cmdline"), env, folder)):
                link.send(Warn(why))
                return


def why_alone(words: Sequence[str], env: Mapping[str, str], folder: Path) -> str | None:
    starter = find_nested(words)
    if not starter or starter.name == "deepspeed":
        return None
    if starter.confined_by:
        return starter.warning
    if starter.name == "torchrun":
        is_told = "PET_NNODES" in env
    else:
        has_hook = str(hook.place(folder)) in env.get("PYTHONPATH", "").split(":")
        is_told = has_hook and hook.WORLD_VARIABLE in env
    options = " ".join(options_of(words[starter.options_at :]))
    if is_told or re.search(r"--(nnodes|num.machines)", options):
        return None
    return (
        f"the command started {starter.name}, which knows of no other node, so each may train "
        f"alone; put the {starter.name} line itself after `--`"
    )
