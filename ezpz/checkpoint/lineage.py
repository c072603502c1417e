"""Remembers the checkpoint that a model was loaded from, until the model is next saved beside it.

If that was not the newest one, the run has rolled back, and that save sets the later ones aside.
"""

import weakref
from pathlib import Path

from torch import nn

from ezpz.distributed.slots import unwrapped

_loaded: "weakref.WeakKeyDictionary[nn.Module, tuple[Path, int]]" = weakref.WeakKeyDictionary()


def note_load(model: nn.Module, folder: Path, step: int) -> None:
    _loaded[unwrapped(model)] = folder.absolute().parent.resolve(), step


def loaded_step(model: nn.Module, directory: Path) -> int | None:
    source, step = _loaded.get(unwrapped(model), (None, None))
    return step if source == directory.resolve() else None


def forget_load(model: nn.Module, directory: Path) -> None:
    if loaded_step(model, directory) is not None:
        del _loaded[unwrapped(model)]
