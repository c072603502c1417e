"""Which of a rank's processes an ending signal is meant for."""

from pathlib import Path

from ezpz.common.processes import process_table

SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "busybox", "time"})
_FILTERS = frozenset(
    {"tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "cut", "tr", "ts", "pv", "gzip", "zstd"}
)


def programs(pid: int) -> list[int]:
    """Return who should get a signal that is meant for the rank `pid`.

    Not its helpers: a DataLoader worker that dies takes the training loop with it, before the
    checkpoint. But a shell passes no signal on, so its children get it directly.
    """
    if not is_shell(pid):
        return [pid]
    children = [child for child in process_table().values() if child.parent == pid]
    # A pipeline's `tee` ends with its input. If it went first, the program could not print.
    meant = [
        child.pid for child in children if not (child.name in _FILTERS and _is_piped(child.pid))
    ]
    return [pid, *(found for child in meant for found in programs(child))]


def is_shell(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/exe").readlink().name in SHELLS
    except OSError:
        return False


def _is_piped(pid: int) -> bool:
    try:
        return str(Path(f"/proc/{pid}/fd/0").readlink()).startswith("pipe:")
    except OSError:
        return False
