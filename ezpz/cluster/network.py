"""Looks at this machine's network interfaces and adapters."""

import fcntl
import socket
import struct
from pathlib import Path

_SIOCGIFADDR = 0x8915


def interface_address(interface: str) -> str | None:
    """Return the IPv4 address of a network interface such as `eth0`, or None if it has none."""
    with socket.socket() as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()[:15]))
        except OSError:
            return None
    return socket.inet_ntoa(answer[20:24])


def interface_with_address(address: str) -> str | None:
    """Return the name of this machine's network interface that has an IPv4 address."""
    names = (name for _, name in socket.if_nameindex())
    return next((name for name in names if interface_address(name) == address), None)


def fast_network_address(chosen_interface: str | None, root: Path = Path("/")) -> str | None:
    """Return this machine's IP address on the chosen interface, else on Slingshot or InfiniBand."""
    if chosen_interface:
        return interface_address(chosen_interface)
    interfaces = root / "sys/class/net"
    for _, name in sorted(socket.if_nameindex(), key=lambda pair: pair[1]):
        is_infiniband = read_sysfs(interfaces / name / "type") == "32"
        is_up = read_sysfs(interfaces / name / "operstate") not in ("down", "")
        is_fast = is_infiniband or name.startswith("hsn")  # Slingshot's interfaces.
        if is_up and is_fast and (address := interface_address(name)):
            return address
    return None


def detect_fast_network(root: Path = Path("/")) -> tuple[str, str]:
    """Return the libfabric provider and name of this node's network, as ("cxi", "Slingshot").

    Both are empty if it has none. RoCE comes last, since beside another it serves for management.
    """
    if any(root.glob("dev/cxi[0-9]*")):
        return "cxi", "Slingshot"
    ports = root.glob("sys/class/infiniband/*/ports/*")
    active = [port for port in ports if "ACTIVE" in read_sysfs(port / "state")]
    layers = {read_sysfs(port / "link_layer") for port in active}
    if any((port.parents[1] / "device/driver").resolve().name == "efa" for port in active):
        return "efa", "EFA"
    if "InfiniBand" in layers:
        return "verbs", "InfiniBand"
    return ("verbs", "RoCE") if "Ethernet" in layers else ("", "")


def read_sysfs(file: Path) -> str:
    """Return the text of a file under /sys, or "" if it is missing or a cgroup denies it."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""
