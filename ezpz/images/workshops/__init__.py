"""Where an image is put together. Each engine runs the same recipe in its own way."""

from pathlib import Path

from ezpz.engines import Apptainer, Engine
from ezpz.images.builder import Builder
from ezpz.images.commands import Progress

__all__ = ["Builder", "open_builder"]


def open_builder(engine: Engine, folder: Path, progress: Progress) -> Builder:
    if isinstance(engine, Apptainer):
        from ezpz.engines.apptainer.builder import SandboxBuilder

        return SandboxBuilder(folder, engine, progress)
    from ezpz.engines.oci.builder import CommitBuilder

    return CommitBuilder(folder, engine, progress)
