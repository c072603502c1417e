"""Remembers the times, speeds and memory sizes that ezpz has just measured.

`History` marks them in its file, under whatever name they are logged, so that `ezpz rerun --check`
does not compare them. They are recognised by identity so that they can stay plain floats:
`yaml.safe_dump` and `torch.load` refuse a subclass.
"""

import collections
from collections.abc import Mapping
from typing import Any

_KEPT = 1024

# Holding each float keeps its id from being given to another.
_recent: collections.OrderedDict[int, float] = collections.OrderedDict()


def mark_as_perf_metric(value: float) -> float:
    """Return `value` marked as a time, speed or memory size, which `ezpz rerun --check` skips."""
    own = float(value) * 1.0  # A new object, since a constant such as 0.0 is shared.
    _recent[id(own)] = own
    if len(_recent) > _KEPT:
        _recent.popitem(last=False)
    return own


def perf_metric_keys(metrics: Mapping[str, Any]) -> list[str]:
    """Return the keys of the metrics that are times, speeds or memory sizes measured by ezpz."""
    return [key for key, value in metrics.items() if id(value) in _recent] if _recent else []
