"""The original ezpz's older name for `ezpz.distributed`, which its programs may still import."""

import warnings
from typing import Any

from ezpz import distributed

warnings.warn("ezpz.dist is now ezpz.distributed", DeprecationWarning, stacklevel=2)


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__all__":
        raise AttributeError(name)
    return getattr(distributed, name)
