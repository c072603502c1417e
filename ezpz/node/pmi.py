"""Tells whether a task's connection to its launcher's MPI service (PMI) is still unused.

MPI can be initialised only once in a run of srun or mpiexec, so only ranks that have left it alone
can be started again in that run. `task.sh` runs this file, whose exit status 0 means unused.
"""

import os
import select
import socket
import sys
from collections.abc import Mapping

# Linux lowers this option of a socket with every byte that anyone reads from it. It starts at -1.
_SO_PEEK_OFF = 42
# With these, a rank opens a connection of its own, as to PMIx or PALS, which cannot be watched.
_OTHER_ROUTES = ("PMIX_RANK", "PMI_PORT", "PMI_CONTROL_PORT", "PALS_APID", "I_MPI_PMI_LIBRARY")


def is_pmi_unused(env: Mapping[str, str]) -> bool:
    """Return whether it is certain that no rank has used the connection since the first call."""
    if any(name in env for name in _OTHER_ROUTES):
        return False
    if "PMI_FD" not in env:
        return True
    try:
        with socket.socket(fileno=os.dup(int(env["PMI_FD"]))) as connection:
            was_read = connection.getsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF) == 0
            if was_read or select.select([connection], [], [], 0)[0]:
                return False
            connection.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, 1)
            return True
    except (OSError, ValueError):
        return False


if __name__ == "__main__":
    sys.exit(not is_pmi_unused(os.environ))
