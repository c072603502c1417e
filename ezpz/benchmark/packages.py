"""Prints the versions of the packages that the examples need, as the first rank sees them."""

import contextlib
import importlib.metadata
import json
import platform

from ezpz.benchmark.suite import EXAMPLES, RUNTIME_PACKAGES
from ezpz.cluster.rank_env import get_rank


def main() -> None:
    versions = {"python": platform.python_version()}
    extras = {name for example in EXAMPLES.values() for name in example.packages}
    for name in (*RUNTIME_PACKAGES, *sorted(extras)):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    print(json.dumps(versions))


if __name__ == "__main__" and get_rank() == 0:
    main()
