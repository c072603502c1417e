"""This machine's network interfaces."""

import contextlib
import fcntl
import socket
import struct
from pathlib import Path

_GET_ADDRESS = 0x8915
_SLINGSHOT = "hsn"
_INFINIBAND_TYPE = "32"


def interface_address(interface: str) -> str | None:
    with socket.socket() as probe:
        try:
            answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", interface.encode()[:15]))
        except OSError:
            return None
    return socket.inet_ntoa(answer[20:24])


def interface_with_address(address: str) -> str | None:
    return next(
        (name for _, name in socket.if_nameindex() if interface_address(name) == address), None
    )


def fast_network_address(interfaces: Path = Path("/sys/class/net")) -> str | None:
    """Return this machine's address on Slingshot or InfiniBand."""
    for _, name in sorted(socket.if_nameindex(), key=lambda pair: pair[1]):
        with contextlib.suppress(OSError):
            kind = (interfaces / name / "type").read_text().strip()
            is_fast = name.startswith(_SLINGSHOT) or kind == _INFINIBAND_TYPE
            is_down = (interfaces / name / "operstate").read_text().strip() == "down"
            if is_fast and not is_down and (address := interface_address(name)):
                return address
    return None


def bulk_transfer_address(chosen_interface: str | None) -> str | None:
    """Return where large transfers should reach this machine, if not at its usual address."""
    return interface_address(chosen_interface) if chosen_interface else fast_network_address()


# MERGED from ezpz.cluster.adapters


def detect_fast_network(root: Path = Path("/")) -> tuple[str, str]:
    """Return the fastest one's provider and name. Beside another, RoCE is for management."""
    if any(root.glob("dev/cxi[0-9]*")):
        return "cxi", "Slingshot"
    ports = root.glob("sys/class/infiniband/*/ports/*")
    active = [port for port in ports if "ACTIVE" in _read(port / "state")]
    layers = {_read(port / "link_layer") for port in active}
    if any((port.parents[1] / "device/driver").resolve().name == "efa" for port in active):
        return "efa", "EFA"
    if "InfiniBand" in layers:
        return "verbs", "InfiniBand"
    return ("verbs", "RoCE") if "Ethernet" in layers else ("", "")


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
