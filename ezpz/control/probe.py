"""Asks hosts whether they are up at all, by knocking at their ssh port."""

import socket
import threading
from collections.abc import Sequence

UNREACHABLE = "unreachable; check the node, or leave it out"
# If more are missing, the launcher or the network is at fault, and asking would take minutes.
MOST_HOSTS = 512

_PROBE_SECONDS = 2
_THREADS = 64


def unreachable(hosts: Sequence[str], witness: str | None) -> list[str]:
    """Return the hosts that do not answer, unless `witness`, which is up, does not either."""
    if len(hosts) > MOST_HOSTS:
        return []
    waiting, silent = iter([*filter(None, [witness]), *hosts]), set()

    def knock() -> None:
        silent.update([host for host in waiting if not _answers(host)])

    count = min(_THREADS, len(hosts) + 1)
    threads = [threading.Thread(target=knock, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    down = [host for host in hosts if host in silent]
    is_credible = witness not in silent if witness else len(down) < max(2, len(hosts) / 2)
    return down if is_credible else []


def _answers(host: str) -> bool:
    try:
        socket.create_connection((host.rpartition("@")[2], 22), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True
