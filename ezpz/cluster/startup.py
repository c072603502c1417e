"""How long nodes may take to answer, and what to say when they do not."""

import collections
import os
from collections.abc import Mapping, Sequence

from ezpz.cluster.hostlist import brief
from ezpz.common.environment import read_positive_number

DEFAULT_START_TIMEOUT = 300


def start_timeout() -> float:
    return read_positive_number(os.environ, "EZPZ_START_TIMEOUT", DEFAULT_START_TIMEOUT)


def fold_errors(hosts: Sequence[str], errors: Mapping[str, str]) -> str:
    """Say each distinct error once, with its hosts."""
    hosts_by_error = collections.defaultdict(list)
    for host in [*filter(errors.__contains__, hosts), *errors.keys() - {*hosts}]:
        hosts_by_error[errors[host]].append(host)
    return " | ".join(f"{brief(names)}: {error}" for error, names in hosts_by_error.items())
