"""How a job is run, as opposed to what runs where."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple


class RunOptions(NamedTuple):
    grace: float = 30
    """How long the ranks may go on after an ending signal from outside."""
    schedulers_grace: float = 0
    """The same if the scheduler sent it, which then sets the time itself. 0: `grace`."""
    is_job_script: bool = False
    """Whether this process is the job's script, so that a SIGTERM is the scheduler's."""
    timeout: float = 0
    """How long they may print nothing. 0: for ever."""
    time_limit: float = 0
    """How long they may run. 0: for ever."""
    kill_after: float = 0
    """For a trial: how long the attempt may take from its start, with no stacks and no grace."""
    filters: Sequence[str] = ()
    log_dir: Path | None = None
    record: Path | None = None
    retries: int = 0
    auto_retry: bool = False
    spare_nodes: int | None = None
    max_failover_retries: int | None = None
    spares_left: int = 0
    """For one attempt: how many nodes could still be replaced."""
    kernel_bytes: int = 0
    """How much of compiled kernels the store may keep. 0: none are kept or sent."""
    warn_at: float = 0
    """The time at which the ranks are warned that the job is about to end. 0: never."""
    warn_before: float = 0
    """How long the job then has left."""
    warn_signal: int = 0
    """The signal to warn them with. 0: the one that each has a handler for."""
    metrics_note: str = ""
    on_start: Callable[[], None] = lambda: None
    """Hears that the program's ranks are about to start."""
    on_end_signal: Callable[[], None] = lambda: None
    """Hears at once of a signal from outside that ends the launch."""
