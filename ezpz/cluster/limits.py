"""The limit on open files, which is often 1,024 unless a process asks for more."""

import resource

_FOR_EVERYTHING_ELSE = 1024


def files_for(connections: int) -> int:
    return connections + _FOR_EVERYTHING_ELSE


def allow_open_files(count: int) -> int:
    """Raise the soft limit to `count`, or as far as it goes. Return how many are allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        except (OSError, ValueError):  # macOS allows less than its hard limit says.
            return soft
    return allowed
