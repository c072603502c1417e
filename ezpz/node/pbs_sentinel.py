"""A process through which PBS tells a node what becomes of the job.

PBS kills and suspends only the sessions that it knows, and ranks have sessions of their own. If it
knew those, its SIGTERM would also end the data loaders that a last checkpoint needs. So it is told
of an idle shell, and the agent does to the ranks whatever happens to that.
"""

import os
import signal
import subprocess
from collections.abc import Iterator

from ezpz.cluster.schedulers import scheduler_named
from ezpz.engines.base import IGNORE_SIGNALS


def attach_sentinel(scheduler_name: str) -> "subprocess.Popen[bytes] | None":
    """Start one, which ends with the agent. Return None if the scheduler does not take it."""
    scheduler, pipe = scheduler_named(scheduler_name), subprocess.PIPE
    sentinel = subprocess.Popen(
        ["/bin/sh", "-c", f"{IGNORE_SIGNALS}; echo; read -r _"],
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        start_new_session=True,
    )
    assert sentinel.stdout
    sentinel.stdout.readline()  # Now it ignores the job's signals.
    if scheduler and scheduler.attach(os.environ, sentinel.pid):
        return sentinel
    sentinel.communicate()
    return None


def fate_of(sentinel: "subprocess.Popen[bytes]") -> Iterator[int]:
    """Yield SIGSTOP and SIGCONT as they come, and at last SIGKILL."""
    while True:
        _, status = os.waitpid(sentinel.pid, os.WUNTRACED | os.WCONTINUED)
        if os.WIFSTOPPED(status):
            yield signal.SIGSTOP
        elif os.WIFCONTINUED(status):
            yield signal.SIGCONT
        else:
            yield signal.SIGKILL
            return
