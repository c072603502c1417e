"""A program that makes a running container's root read-only. It starts in its user namespace.

`mount --namespace` cannot do that for a rootless container, since it may not return to the host's.
"""

import ctypes
import os

_CLONE_NEWNS = 0x20000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND = 1, 32, 4096


def main(arguments: list[str]) -> int:
    """Remount the root of the container whose pid is the one argument, as read-only."""
    (pid,) = arguments
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.setns(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY), _CLONE_NEWNS):
        raise SystemExit(f"setns: {os.strerror(ctypes.get_errno())}")
    # An ordinary user may not clear these. statvfs and mount number them alike.
    locked = os.statvfs("/").f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    flags = ctypes.c_ulong(_MS_REMOUNT | _MS_BIND | _MS_RDONLY | locked)
    if libc.mount(None, b"/", None, flags, None):
        raise SystemExit(f"mount: {os.strerror(ctypes.get_errno())}")
    return 0
