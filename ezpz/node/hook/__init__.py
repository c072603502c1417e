"""Code that runs inside the ranks' Pythons, which find it first on their PYTHONPATH."""

from pathlib import Path

WORLD_VARIABLE = "EZPZ_NESTED_WORLD"
"""For an Accelerate that a script calls: the fields of a `nested.World`."""
GPU_VARIABLE = "EZPZ_GPU_VENDOR"
"""Names the vendor whose GPU a rank must see, or `any`. It turns `gpu_check` on."""
NO_GPU_STATUS = 69
"""The exit status of a rank that `gpu_check` has ended."""


def hook_folder(folder: Path) -> Path:
    return folder / "hook"


def install_hook(folder: Path, wants_stacks: bool) -> str:
    """Return the entry for PYTHONPATH."""
    here, there = Path(__file__).parent, hook_folder(folder)
    there.mkdir()
    (there / "sitecustomize.py").write_bytes((here / "sitecustomize.py").read_bytes())
    (there / "_ezpz_nested.py").write_bytes((here.parent / "nested.py").read_bytes())
    (there / "_ezpz_gpu_check.py").write_bytes((here / "gpu_check.py").read_bytes())
    (there / "_ezpz_hub_calls.py").write_bytes((here / "hub_calls.py").read_bytes())
    (there / "_ezpz_signal_calls.py").write_bytes((here / "signal_calls.py").read_bytes())
    (there / "_ezpz_snapshot.py").write_bytes((here / "snapshot.py").read_bytes())
    (there / "_ezpz_snapshot_view.py").write_bytes((here / "snapshot_view.py").read_bytes())
    (there / "handlers").mkdir()
    if wants_stacks:
        (there / "stacks").mkdir()
    return str(there)
