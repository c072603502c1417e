"""Reads numbers from environment variables, and names those that ezpz's processes share."""

import math
from collections.abc import Mapping

from ezpz.common.errors import EzpzError


def read_positive_number(env: Mapping[str, str], name: str, default: float) -> float:
    """Return the positive number in an environment variable, or `default` if it is unset or ""."""
    text = env.get(name, "").strip()
    if not text:
        return default
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise EzpzError(f"{name}={text!r} is not a positive number; write it as 600 or 191.5, no unit")


ADDRESS_VARIABLE = "EZPZ_CONTROL"
"""Tells an agent how to reach the CLI. Every launcher must carry it to the nodes."""
DEBUGGER_VARIABLE = "EZPZ_DEBUGGER"
"""Tells a rank of its agent's socket, which gives each connection a line of the job's input."""
NOTES_VARIABLE = "EZPZ_NOTES"
"""A folder of the agent's. Rank 0 lists its metrics files in the file `metrics` there."""
RESUMABLE_PREFIX = "resumable-"
"""With LOCAL_RANK, names a file in that folder. It says that the rank saves only together with all
others, so that after a failure it may be killed at once."""
MEMORY_VARIABLE = "EZPZ_MEMORY_DIR"
"""If the launch may retry: a private folder in the node's memory, which outlives the ranks."""
UNFINISHED_PREFIX = "unfinished-"
"""Names a file as `RESUMABLE_PREFIX` does. It has the signal that ended the rank's training."""
FIRST_LAUNCH_VARIABLE = "EZPZ_FIRST_LAUNCH_ID"
"""The id of a launch's first attempt, which is the same in all its attempts."""
