"""In the ranks: training scripts to run (`python3 -m ezpz.examples.NAME`) and to copy."""

import os
from pathlib import Path

from ezpz.distributed.collectives import broadcast
from ezpz.output_paths import get_timestamp
from ezpz.utils.run_identity import run_folder_name

__all__ = ["get_example_outdir"]


def get_example_outdir(module_name: str, base_dir: str | os.PathLike[str] | None = None) -> Path:
    """Create and return `<base_dir or outputs>/<module_name>/<time>`. Every rank must call it."""
    folder = Path(
        base_dir or "outputs", module_name, run_folder_name() or broadcast(get_timestamp())
    ).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
