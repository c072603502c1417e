"""Ends what `ezpz shell` started once its input closes, as it does when ezpz is killed."""

import sys

from ezpz.common import processes


def main(arguments: list[str]) -> int:
    (marker,) = arguments
    sys.stdin.read()
    processes.kill_family(marker)
    return 0
