"""A summary of a model's layers, and a debugger for one rank."""

import pdb
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ezpz.cluster.rank_env import get_rank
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


def breakpoint(rank: int = 0) -> None:
    """Open the debugger on `rank`, at the caller. The others wait at their next collective.

    Under `ezpz launch` it takes keyboard input on any node; under other launchers, only on rank 0.
    """
    if get_rank() == rank:
        pdb.Pdb().set_trace(sys._getframe(1))
