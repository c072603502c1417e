"""Code that runs inside the ranks' Pythons, which find a copy of it first on their PYTHONPATH.

Python imports `sitecustomize.py` at its start, and that turns the other files on. To add one, put
it in this folder, from where it is copied as `_ezpz_NAME`, and call it from `sitecustomize.py`. It
runs in anyone's Python from 3.9 on, so it must import nothing of ezpz and little else.
`import_watch` lets it wait for a library's import. It reports through files beside its copy, which
the agent reads.
"""

from pathlib import Path

WORLD_VARIABLE = "EZPZ_NESTED_WORLD"
"""Holds the fields of a `nested.RendezvousSettings`, for an Accelerate that a script calls."""
GPU_VARIABLE = "EZPZ_GPU_VENDOR"
"""Names the vendor whose GPU a rank must see, or `any`. It turns `gpu_check` on."""
TASK_VARIABLE = "EZPZ_LOCAL_TASK"
"""Numbers the launcher's task, on its node, from which a process descends. torchrun leaves it."""
NO_GPU_STATUS = 69
"""The exit status of a rank that `gpu_check` has ended."""


def py_hook_folder(folder: Path) -> Path:
    """Return the subfolder for the sitecustomize code that ezpz injects into each rank's Python."""
    return folder / "hook"


def install_sitecustomize_hook(folder: Path, wants_stacks: bool, observes: bool = False) -> str:
    """Copy ezpz's sitecustomize code for the ranks into `folder`. Return its PYTHONPATH entry."""
    source, target = Path(__file__).parent, py_hook_folder(folder)
    (target / "handlers").mkdir(parents=True)
    if wants_stacks:
        (target / "stacks").mkdir()
    if observes:
        (target / "facts").mkdir()
        (target / "exceptions").mkdir()
    for file in (*source.iterdir(), source.parent / "nested.py"):
        if file.suffix == ".py" and not file.name.startswith(("_", ".")):
            name = file.name if file.stem == "sitecustomize" else f"_ezpz_{file.name}"
            (target / name).write_bytes(file.read_bytes())
    return str(target)


def clear_rank_notes(folder: Path) -> None:
    """Delete what ranks that have ended noted of themselves, so that it counts for no later one."""
    for kind in ("handlers", "stacks", "facts", "exceptions"):
        for note in py_hook_folder(folder).glob(f"{kind}/*"):
            note.unlink(missing_ok=True)
