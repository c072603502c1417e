"""Counts the data that processes move through TCP sockets, which `/proc/PID/io` leaves out."""

import contextlib
import socket
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

# From linux/sock_diag.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO, _ESTABLISHED = 2, 1 << 1
_INODE_AT, _ATTRIBUTES_AT, _BYTES_ACKED_AT = 84, 88, 120
# Rank 0's store hears a little from every rank all the time, which adds up to much.
_LEAST_BYTES = 1 << 15


class SocketTraffic:
    """Asks the kernel, from look to look, how much each of this node's connections has carried."""

    def __init__(self) -> None:
        self._totals: dict[int, int] = {}
        self._moved: dict[str, int] = {}

    def look(self) -> None:
        """Note the connections that have carried much since the last look."""
        earlier, self._totals = self._totals, {}
        for family in (socket.AF_INET, socket.AF_INET6):
            with contextlib.suppress(OSError, AttributeError):  # Only Linux has netlink.
                self._totals.update(_totals_by_inode(family))
        moved = {
            k: total - earlier.get(k, 0 if earlier else total) for k, total in self._totals.items()
        }
        self._moved = {f"socket:[{k}]": size for k, size in moved.items() if size >= _LEAST_BYTES}

    def moved_by(self, pids: Iterable[int]) -> int:
        """Return the bytes that those connections of these processes have carried."""
        own = set()
        for pid in pids if self._moved else ():
            with contextlib.suppress(OSError):
                for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                    with contextlib.suppress(OSError):
                        own.add(str(descriptor.readlink()))
        return sum(size for name, size in self._moved.items() if name in own)


def _totals_by_inode(family: int) -> Iterator[tuple[int, int]]:
    wanted = struct.pack(
        "=BBBxI48x", family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _ESTABLISHED
    )
    head = struct.pack("=IHHII", 16 + len(wanted), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(head + wanted)
        while data := kernel.recv(1 << 16):
            while data:
                length, kind = struct.unpack_from("=IH", data)
                if kind != _SOCK_DIAG_BY_FAMILY:  # The end of the list, or an error.
                    return
                message, data = data[:length], data[_aligned(length) :]
                yield struct.unpack_from("=I", message, _INODE_AT)[0], _bytes_carried(message)


def _bytes_carried(message: bytes) -> int:
    at = _ATTRIBUTES_AT
    while at < len(message):
        length, kind = struct.unpack_from("=HH", message, at)
        if kind == _INET_DIAG_INFO and length >= 4 + _BYTES_ACKED_AT + 16:
            return sum(struct.unpack_from("=QQ", message, at + 4 + _BYTES_ACKED_AT))
        at += _aligned(length)
    return 0


def _aligned(length: int) -> int:
    return (length + 3) & ~3
