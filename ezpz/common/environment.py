"""Numbers from environment variables."""

import math
import os

from ezpz.common.errors import EzpzError


def read_positive_number(name: str, default: float) -> float:
    if not (text := os.environ.get(name, "").strip()):
        return default
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise EzpzError(f"{name}={text!r} is not a positive number; write it as 600 or 191.5, no unit")


# MERGED from ezpz.cluster.programs

ADDRESS_VARIABLE = "EZPZ_CONTROL"
"""Tells a `node_module_argv` how to reach the CLI. Every launcher must carry it to the nodes."""
DEBUGGER_VARIABLE = "EZPZ_DEBUGGER"
"""Tells a rank of its agent's socket, which gives each connection a line of the job's input."""
NOTES_VARIABLE = "EZPZ_NOTES"
"""A folder of the agent's. Rank 0 leaves `metrics` there, with a line for each file of them."""
