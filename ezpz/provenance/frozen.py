"""Gets back a project's files from an image that was built with --freeze."""

import csv
import os
import subprocess
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.engines import find_unsquashfs
from ezpz.images.store import Image
from ezpz.provenance.packing import entries_in
from ezpz.sif_table import file_system_offset

_NOT_THE_PROJECTS = ("bin", "cuda")


def frozen_files(image: Image, folder: Path) -> dict[str, Path]:
    """They are those in /env that no package installed. `folder` is a new one."""
    if not (image.metadata.get("project") or {}).get("is_frozen"):
        return {}
    options = ["-no-xattrs", "-no-progress", "-offset", str(file_system_offset(image.path))]
    argv = [find_unsquashfs(), *options, "-dest", str(folder), str(image.path), "env"]
    if subprocess.run(argv, capture_output=True).returncode:
        raise EzpzError(
            f"cannot unpack {image.name} to search it for secrets; free some space in /tmp"
        )
    env, installed = folder / "env", set()
    for listing in env.glob("*.dist-info/RECORD"):
        rows = csv.reader(listing.read_text(errors="replace").splitlines())
        installed |= {os.path.normpath(row[0]) for row in rows if row}
    names = (file.relative_to(env) for file in entries_in(env) if not file.is_symlink())
    own = (
        name for name in names if name.parts[0] not in _NOT_THE_PROJECTS and name.suffix != ".pyc"
    )
    return {f"image/{name}": env / name for name in own if str(name) not in installed}
