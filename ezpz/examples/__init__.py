"""In the ranks: training scripts to run (`python3 -m ezpz.examples.NAME`) and to copy."""

import os
from pathlib import Path

from ezpz.distributed.objects import broadcast
from ezpz.utils.identity import folder_name
from ezpz.utils.text import get_timestamp

__all__ = ["get_example_outdir"]


def get_example_outdir(module_name: str, base_dir: str | os.PathLike[str] | None = None) -> Path:
    """Create and return `<base_dir or outputs>/<module_name>/<time>`. Every rank must call it."""
    folder = Path(
        base_dir or "outputs", module_name, folder_name() or broadcast(get_timestamp())
    ).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
