"""A summary of a model's layers, and a debugger for one rank."""

import io
import os
import pdb
import socket
import sys
from collections.abc import Sequence
from typing import IO, Any, cast

import torch

from ezpz.cluster.rank_env import get_rank
from ezpz.common.environment import DEBUGGER_VARIABLE
from ezpz.log import get_logger

logger = get_logger(__name__)


def model_summary(
    model: torch.nn.Module,
    verbose: bool = False,
    depth: int = 1,
    input_size: Sequence[int] | None = None,
) -> Any | None:
    """Return torchinfo's table of the layers, or None if torchinfo is not installed."""
    try:
        import torchinfo
    except ImportError:
        logger.warning("model_summary needs torchinfo; install ezpz's `profile` extra.")
        return None
    return torchinfo.summary(model, input_size=input_size, depth=depth, verbose=int(verbose))


class _LaunchInput(io.TextIOBase):
    """Reads lines from the standard input of `ezpz launch`, through this node's agent."""

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.environ[DEBUGGER_VARIABLE])
            return connection.makefile(errors="replace").read()


def breakpoint(rank: int = 0) -> None:
    """Open the debugger on `rank`, at the caller. The others wait at their next collective.

    Under `ezpz launch` it takes keyboard input on any node; under other launchers, only on rank 0.
    """
    if get_rank() != rank:
        return
    if rank != 0 and DEBUGGER_VARIABLE in os.environ:
        debugger = pdb.Pdb(stdin=cast(IO[str], _LaunchInput()), stdout=sys.stdout)
    else:
        debugger = pdb.Pdb()
    debugger.set_trace(sys._getframe(1))
