"""Ends a rank whose torch sees no GPU, in a job that was planned for them, as it imports torch.

`hook` copies this file to where any Python 3.9 may import it, so it imports nothing of ezpz.
"""

from __future__ import annotations

import os
import re
import signal
import sys
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

# `hook` has these two as well.
VARIABLE = "EZPZ_GPU_VENDOR"
"""cuda, rocm or xpu; or "any", if the job has GPUs and nobody knows whose."""
STATUS = 69
"""The rank's exit status: sysexits.h's "service unavailable"."""

_NAMES = {"cuda": "NVIDIA GPU", "rocm": "AMD GPU", "xpu": "Intel GPU", "any": "GPU"}
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_PATIENCE_SECONDS = 120


class TorchFinder:
    """First on `sys.meta_path`. It has the others find torch, and checks once that has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (one.find_spec(name, path, target) for one in later if hasattr(one, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_check(module: Any) -> None:
                load(module)
                if module.__name__ == "torch":
                    check(module)

            spec.loader.exec_module = load_and_check  # type: ignore[method-assign]
        return spec


def check(torch: Any) -> None:
    if VARIABLE not in os.environ or _starts_ranks(os.getpid()):
        return
    # What this process starts, such as a loader's workers, may then do as it likes.
    vendor = os.environ.pop(VARIABLE)
    if os.environ.get("TORCH_DEVICE", "").strip().lower() == "cpu":
        return
    is_for_gpus = any(getattr(torch.version, name, None) for name in ("cuda", "hip", "xpu"))
    if not is_for_gpus:
        why, remedy = f"torch {torch.__version__} is built for the CPU", "use a torch for GPUs"
    else:
        backend = torch.xpu if getattr(torch.version, "xpu", None) else torch.cuda
        # A child can also fail for being one, as when CuPy has started CUDA. Then ask here.
        if _a_child_finds_one(backend) or not (why := _why_none(backend)):
            return
        remedy = "check the node's driver and the GPU masks"
    masks = {name: os.environ[name] for name in _MASKS if name in os.environ}
    hiding = [f"{name}={mask!r}" for name, mask in masks.items() if mask.strip() in ("", "-1")]
    if hiding and _is_a_helper():
        print(f"ezpz: {sys.argv[0]} runs on the CPU, since it has {hiding[0]}", file=sys.stderr)
        return
    _end(
        f"rank {os.environ.get('RANK', 0)} on {os.uname().nodename} sees no {_NAMES[vendor]} "
        f"({hiding[0] if hiding and is_for_gpus else why}); {remedy}, "
        "or run on the CPU with --gpu none"
    )


def _why_none(backend: Any) -> str:
    """Start torch.cuda or torch.xpu. `is_available` may only count, and gives no reason."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            backend.init()
    except Exception as error:  # noqa: BLE001 (torch raises several kinds)
        # The driver's own words come last, after torch's advice.
        line = str(error).strip().partition("\n")[0]
        drivers = re.search(r"Error \d+: .*", line)
        return (drivers[0] if drivers else line.partition(". ")[0])[:120] or repr(error)
    return ""


def _a_child_finds_one(backend: Any) -> bool:
    """Here, a started driver would ignore a mask that the script sets later, and break forks."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of a fork beside threads.
            child = os.fork()
        if not child:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_PATIENCE_SECONDS)
                os._exit(bool(_why_none(backend)))
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0
    except OSError:
        return False


def _words(pid: int, name: str) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")
    except OSError:
        return []


def _starts_ranks(pid: int) -> bool:
    """Whether that process is torchrun or its like, whose workers are the ranks."""
    return bool(sys.modules["_ezpz_nested"].find_nested_launcher(_words(pid, "cmdline")))


def _is_a_helper() -> bool:
    """Whether the rank's own program has started this process."""
    parent = os.getppid()
    is_the_programs = any(entry.startswith(f"{VARIABLE}=") for entry in _words(parent, "environ"))
    return is_the_programs and not _starts_ranks(parent)


def _end(message: str) -> None:
    """An exception could be caught, by a script to which torch is optional."""
    import traceback

    line = f"RuntimeError: {message}"
    stack = [frame for frame in traceback.extract_stack() if "importlib" not in frame.filename]
    text = "".join(traceback.format_list([one for one in stack if one.filename != __file__]))
    try:
        sys.stdout.flush()
        print(f"Traceback (most recent call last):\n{text}{line}", file=sys.stderr, flush=True)
        # The agent does not read the stderr of a lone rank.
        Path(os.environ["EZPZ_NOTES"], "error").write_text(line)
    finally:
        os._exit(STATUS)
