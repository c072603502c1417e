"""Starts and ends MPI through mpi4py, where that is installed and works with the launcher."""

import atexit
import functools
import os
import sys
from typing import Any

from ezpz.cluster.rank_env import rank_info_from_launcher, read_rank_info, started_by_mpi
from ezpz.common.errors import is_crashing


@functools.cache
def mpi_world_communicator() -> Any | None:
    """Return MPI's COMM_WORLD if it spans exactly this job's ranks, and otherwise None.

    The first call may start MPI, which waits for all ranks.
    """
    size, launched = read_rank_info(os.environ).size, rank_info_from_launcher(os.environ).size
    if not started_by_mpi(os.environ) or size == 1 or (size and launched and size != launched):
        return None
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc.initialize = mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # RuntimeError: mpi4py found no MPI library.
        return None

    if not MPI.Is_initialized():
        # MPI_Init aborts the process under another family's launcher.
        if (MPI.get_vendor()[0] == "Open MPI") != ("OMPI_COMM_WORLD_RANK" in os.environ):
            return None
        MPI.Init_thread()
        atexit.register(_finalize)
    return MPI.COMM_WORLD if size in (None, MPI.COMM_WORLD.Get_size()) else None


def _finalize() -> None:
    """MPI_Finalize waits for all ranks, so a crashed rank must leave without it."""
    from mpi4py import MPI

    if is_crashing() or MPI.Is_finalized():
        return
    # If this is a sys.exit() on one rank, the others must notice instead of waiting for it.
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        dist.destroy_process_group()
    MPI.Finalize()


def abort_mpi_if_crashed() -> None:
    """After a crash, have mpi4py abort at exit instead of waiting for the other ranks.

    This is for a program that started MPI itself, which mpi4py finalizes after `atexit`.
    """
    if "mpi4py.MPI" in sys.modules and sys.modules["mpi4py"].rc.finalize is not False:
        from mpi4py.run import set_abort_status

        set_abort_status(int(is_crashing()))
