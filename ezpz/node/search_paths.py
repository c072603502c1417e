"""Adds the search paths that the user gives with `-x` to the container's own.

On the host, `LD_LIBRARY_PATH=/mine` leaves the GPU's driver and the system's libraries in reach.
In a container the same variable is what leads to them.
"""

import os
from collections.abc import Mapping

from ezpz.engines.base import HOST_ONLY_VARIABLES
from ezpz.node.survey import Survey

_SEARCH_PATHS = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH"),
    *("CPLUS_INCLUDE_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "LD_PRELOAD"),
)
_APPTAINERS_DRIVER = "/.singularity.d/libs"


class SearchPaths:
    def __init__(self, given: Mapping[str, str], survey: Survey) -> None:
        self._given, self._survey = given, survey
        for name in _SEARCH_PATHS:
            survey.ask(name, f'printf %s "${name}"')

    def variables(self) -> dict[str, str | None]:
        changes: dict[str, str | None] = {}
        for name in _SEARCH_PATHS:
            own = self._survey.answer(name)
            if name != "PATH" and name not in HOST_ONLY_VARIABLES and own == os.environ.get(name):
                own = ""  # The engine passed the host's on.
            if name in self._given:
                changes[name] = merge(self._given[name], own)
            elif name in HOST_ONLY_VARIABLES:  # The agent may put more in front of it.
                changes[name] = own or None
        return changes


def merge(users: str, containers: str) -> str:
    """Return the user's entries in their order, and each of the container's where it ranks.

    So the host's /usr/bin, at the end of the user's PATH, does not come before the image's Python.
    """
    own = list(dict.fromkeys(filter(None, containers.split(":"))))
    if not users:
        return _APPTAINERS_DRIVER if _APPTAINERS_DRIVER in own else ""
    merged = users.split(":")
    for number, entry in enumerate(own):
        if entry not in merged:
            later = [merged.index(other) for other in own[number:] if other in merged]
            merged.insert(min(later, default=len(merged)), entry)
    return ":".join(merged)
