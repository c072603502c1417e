"""This machine's network interfaces."""

import contextlib
import fcntl
import socket
import struct
from pathlib import Path

_GET_ADDRESS = 0x8915
_SLINGSHOT = "hsn"
_INFINIBAND_TYPE = "32"


def address_of(interface: str) -> str | None:
    with socket.socket() as probe:
        try:
            answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", interface.encode()[:15]))
        except OSError:
            return None
    return socket.inet_ntoa(answer[20:24])


def interface_with(address: str) -> str | None:
    return next((name for _, name in socket.if_nameindex() if address_of(name) == address), None)


def fast_address(interfaces: Path = Path("/sys/class/net")) -> str | None:
    """Return this machine's address on Slingshot or InfiniBand."""
    for _, name in sorted(socket.if_nameindex(), key=lambda pair: pair[1]):
        with contextlib.suppress(OSError):
            kind = (interfaces / name / "type").read_text().strip()
            is_fast = name.startswith(_SLINGSHOT) or kind == _INFINIBAND_TYPE
            is_down = (interfaces / name / "operstate").read_text().strip() == "down"
            if is_fast and not is_down and (address := address_of(name)):
                return address
    return None


def bulk_address(chosen_interface: str | None) -> str | None:
    """Return where large transfers should reach this machine, if not at its usual address."""
    return address_of(chosen_interface) if chosen_interface else fast_address()
