"""Removes old checkpoints. The ranks share the work, since there is a file for each of them."""

import contextlib
import operator
import shutil
from pathlib import Path

from ezpz.checkpoint_io import folders
from ezpz.checkpoint_io.index import DATA_FILE_NAME
from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_step import AllRanksRunner


def prune_checkpoints(
    collective: AllRanksRunner, directory: Path, keep: int, only_automatic: bool
) -> None:
    """Remove the checkpoints that are older than the newest `keep` intact ones.

    With `only_automatic`, those that the program saved itself are neither counted nor removed.
    """
    older = collective.on_rank_zero(lambda: folders.prunable_checkpoints(directory, only_automatic))
    while 0 < keep < len(older):
        keep -= _has_all_files(collective, older.pop(0))
    if not keep:
        _remove(collective, older)


def _has_all_files(collective: AllRanksRunner, folder: Path) -> bool:
    """Return whether a checkpoint's record and index are intact, and its files have their sizes."""

    def share_out(_: object) -> list[list[tuple[str, int]] | None]:
        try:
            sizes = list(folders.read_checkpoint_index(folder).data_sizes.items())
        except (EzpzError, OSError):
            return [None] * collective.size
        return [sizes[rank :: collective.size] for rank in range(collective.size)]

    share = collective.run_and_scatter(lambda: None, share_out)

    def check() -> bool:
        try:
            for name, size in share or ():
                folders.check_file_size(folder / name, size)
        except (EzpzError, OSError):
            return False
        return share is not None

    return collective.run_and_reduce(check, operator.and_, bool)


def _remove(collective: AllRanksRunner, old: list[Path]) -> None:
    hidden = collective.on_rank_zero(lambda: list(filter(None, map(folders.hide_checkpoint, old))))
    for folder in hidden:
        with contextlib.suppress(OSError):
            (folder / DATA_FILE_NAME.format(collective.rank)).unlink()

    def remove_the_rest() -> None:
        for folder in hidden:
            shutil.rmtree(folder, ignore_errors=True)

    collective.on_rank_zero(remove_the_rest)
