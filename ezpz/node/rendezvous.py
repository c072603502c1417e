"""Chooses where the ranks meet: a port that is free, at an address that other nodes reach."""

import contextlib
import fcntl
import socket
from collections.abc import Sequence

from ezpz.common.errors import EzpzError
from ezpz.common.files import make_private_folder

_CONNECT_SECONDS = 5


def listen(port: int, is_fixed: bool, stack: contextlib.ExitStack) -> socket.socket:
    """Return a listener, to close when the ranks go. No other launch takes its port until `stack`
    ends, though rank 0 may need minutes to open it again."""
    ports = make_private_folder("/tmp") / "ports"
    ports.mkdir(exist_ok=True)
    for candidate in [port] if is_fixed else [*range(port, port + 100), 0]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
            listener = attempt.enter_context(socket.create_server(("", candidate)))
            claim = ports / str(listener.getsockname()[1])
            fcntl.flock(attempt.enter_context(claim.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            attempt.callback(claim.unlink, missing_ok=True)
            stack.enter_context(attempt.pop_all())
            return listener
    raise EzpzError(
        f"MASTER_PORT={port} is in use on this node; unset it, and ezpz finds a free one"
    )


def first_reachable(addresses: Sequence[str], port: int) -> str | None:
    for address in addresses:
        with contextlib.suppress(OSError, UnicodeError):
            socket.create_connection((address, port), _CONNECT_SECONDS).close()
            return address
    return None


def has_loopback_name() -> bool:
    """Debian lists a machine's own name as 127.0.1.1, which gloo would then give to its peers."""
    try:
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:
        return True
