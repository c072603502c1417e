"""Where an image is put together. Each engine runs the same recipe in its own way."""

from pathlib import Path

from ezpz.engines import Apptainer, Engine
from ezpz.images.builder import Workshop
from ezpz.images.commands import Progress

__all__ = ["Workshop", "open_workshop"]


def open_workshop(engine: Engine, folder: Path, progress: Progress) -> Workshop:
    if isinstance(engine, Apptainer):
        from ezpz.engines.apptainer.builder import SandboxWorkshop

        return SandboxWorkshop(folder, engine, progress)
    from ezpz.engines.oci.builder import CommitWorkshop

    return CommitWorkshop(folder, engine, progress)
