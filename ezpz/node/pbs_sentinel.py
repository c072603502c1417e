"""A process through which PBS tells a node what becomes of the job.

PBS kills and suspends only the sessions that it knows, and ranks have sessions of their own. If it
knew those, its SIGTERM would also end the data loaders that a last checkpoint needs. So it is told
of an idle shell, and the agent does to the ranks whatever happens to that.
"""

import os
import signal
from collections.abc import Callable, Iterator, Mapping
from subprocess import PIPE, Popen

from ezpz.cluster.schedulers import scheduler_named
from ezpz.engines.base import IGNORE_SIGNALS


def watch_job_suspend_and_end(
    name: str, env: Mapping[str, str], on_attached: Callable[[], None]
) -> Iterator[int]:
    """Yield SIGSTOP and SIGCONT as the job is suspended and resumed, and SIGKILL when it ends.

    `on_attached` runs once scheduler `name` adopts a dummy process. If it refuses, nothing comes.
    """
    scheduler, argv = scheduler_named(name), ["/bin/sh", "-c", f"{IGNORE_SIGNALS}; echo; read -r _"]
    sentinel = Popen(argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)
    assert sentinel.stdout
    sentinel.stdout.readline()  # Now it ignores the job's signals.
    if not (scheduler and scheduler.attach_pid_to_job(env, sentinel.pid)):
        sentinel.communicate()
        return
    on_attached()
    while True:
        _, status = os.waitpid(sentinel.pid, os.WUNTRACED | os.WCONTINUED)
        if not (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
            break
        yield signal.SIGSTOP if os.WIFSTOPPED(status) else signal.SIGCONT
    yield signal.SIGKILL
