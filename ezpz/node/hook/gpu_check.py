"""Ends a rank whose torch sees no GPU, in a job that was planned for GPUs."""

from __future__ import annotations

import os
import re
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

# The agent knows these two from `hook/__init__.py`.
_VARIABLE = "EZPZ_GPU_VENDOR"
"""cuda, rocm or xpu; or "any", if the job has GPUs and nobody knows whose."""
_STATUS = 69
"""The rank's exit status: sysexits.h's "service unavailable"."""

_NAMES = {"cuda": "NVIDIA GPU", "rocm": "AMD GPU", "xpu": "Intel GPU", "any": "GPU"}
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_PATIENCE_SECONDS = 120


def require_gpu(torch: Any) -> None:
    """End this rank with a clear error unless the torch that it just imported can start a GPU."""
    if _VARIABLE not in os.environ or _starts_ranks(os.getpid()):
        return
    # Without the variable, what this process starts, such as a loader's workers, is not checked.
    vendor = os.environ.pop(_VARIABLE)
    if os.environ.get("TORCH_DEVICE", "").strip().lower() == "cpu":
        return
    is_for_gpus = any(getattr(torch.version, name, None) for name in ("cuda", "hip", "xpu"))
    if not is_for_gpus:
        why, remedy = f"torch {torch.__version__} is built for the CPU", "use a torch for GPUs"
    else:
        backend = torch.xpu if getattr(torch.version, "xpu", None) else torch.cuda
        # A fork can fail just for being one, as when CuPy has started CUDA, so ask again here.
        why = "" if _starts_in_a_fork(backend) else _start_error(backend)
        if not why:
            return
        remedy = "check the node's driver and the GPU masks"
    masks = {name: os.environ[name] for name in _MASKS if name in os.environ}
    hiding = [f"{name}={mask!r}" for name, mask in masks.items() if mask.strip() in ("", "-1")]
    if hiding and _is_a_helper():
        print(f"ezpz: {sys.argv[0]} runs on the CPU, since it has {hiding[0]}", file=sys.stderr)
        return
    _exit_with_error(
        f"rank {os.environ.get('RANK', 0)} on {os.uname().nodename} sees no {_NAMES[vendor]} "
        f"({hiding[0] if hiding and is_for_gpus else why}); {remedy}, "
        "or run on the CPU with --gpu none"
    )


def _start_error(backend: Any) -> str:
    """Start torch.cuda or torch.xpu, and return why that failed. `is_available` gives no reason."""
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


def _starts_in_a_fork(backend: Any) -> bool:
    """In this process, a started driver would ignore a mask that is set later, and break forks."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of a fork beside threads.
            child = os.fork()
        if not child:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_PATIENCE_SECONDS)
                os._exit(bool(_start_error(backend)))
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0
    except OSError:
        return False


def _read_proc_list(pid: int, name: str) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")
    except OSError:
        return []


def _starts_ranks(pid: int) -> bool:
    """Whether that process is torchrun or its like, whose workers are the ranks."""
    return bool(sys.modules["_ezpz_nested"].find_nested_launcher(_read_proc_list(pid, "cmdline")))


def _is_a_helper() -> bool:
    """Whether the rank's own program has started this process."""
    parent = os.getppid()
    names = (entry.partition("=")[0] for entry in _read_proc_list(parent, "environ"))
    return _VARIABLE in names and not _starts_ranks(parent)


def _exit_with_error(message: str) -> None:
    """An exception would not do: a script to which torch is optional could catch it."""
    import traceback

    line = f"RuntimeError: {message}"
    ours = "importlib|_ezpz_(gpu_check|import_watch)"
    stack = [frame for frame in traceback.extract_stack() if not re.search(ours, frame.filename)]
    text = "".join(traceback.format_list(stack))
    try:
        sys.stdout.flush()
        print(f"Traceback (most recent call last):\n{text}{line}", file=sys.stderr, flush=True)
        sys.last_value = RuntimeError(message)  # For `exceptions.py`, as if it had been raised.
    finally:
        os._exit(_STATUS)
