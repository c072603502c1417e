"""Gives pdb the launch's keyboard on any rank. Only rank 0 has that as its own standard input."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than Python takes to start.
if TYPE_CHECKING:
    from typing import Any

_SOCKET_VARIABLE = "EZPZ_DEBUGGER"


class _LaunchInput:
    """Reads lines from the standard input of `ezpz launch`, through this node's agent."""

    def readline(self) -> str:
        import socket

        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.environ[_SOCKET_VARIABLE])
            return connection.makefile(errors="replace").read()


def connect_to_launch(pdb: Any) -> None:
    """Make the debuggers of this module, as `breakpoint()` opens one, read the launch's input."""
    import functools

    set_up = pdb.Pdb.__init__

    @functools.wraps(set_up)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        set_up(self, *args, **kwargs)
        has_no_input = os.environ.get("RANK", "0") != "0" and _SOCKET_VARIABLE in os.environ
        if has_no_input and self.stdin is sys.stdin:
            self.stdin, self.use_rawinput = _LaunchInput(), False

    pdb.Pdb.__init__ = __init__
