"""The one line that names the variables which stay outside the image."""

from collections.abc import Collection, Mapping, Sequence

from ezpz.node.path_variables import SYSTEM_PATH, is_users_place

UNSEEN = "Dropped or replaced, since the ranks cannot see what they name: "

_MOST_NAMES = 12


def about_unseen(
    choosers: Sequence[str], hidden: Collection[str], env: Mapping[str, str]
) -> tuple[str, str]:
    """Return the line and its level. `hidden` name paths or programs, and `env` is the user's.

    A site's modules set a hundred paths that no program misses. A path to data is always named.
    """
    compilers = [name for name in ("CC", "CXX") if name in hidden]
    data = [
        name
        for name in sorted(hidden)
        if name not in compilers and name in env and _is_missed(name, env[name])
    ]
    first = list(dict.fromkeys([*data, *compilers, *choosers]))
    names = list(dict.fromkeys([*first, *sorted(hidden)]))
    most = max(_MOST_NAMES, len(first))
    listed = ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
    text = f"{UNSEEN}{listed}. `--bind PATH` shows a path, and `-x NAME` passes a variable."
    if data:
        return text, "W"
    return text, "I" if first else "D"


def _is_missed(name: str, value: str) -> bool:
    return is_users_place(name) or not SYSTEM_PATH.match(value)
