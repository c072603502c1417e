"""Hostfiles for programs that start their own launchers. Rank 0 writes them."""

import os
from collections.abc import Iterable
from pathlib import Path

from ezpz.cluster.hostfile import read_hostfile
from ezpz.cluster.placement import get_rank
from ezpz.common.files import atomic_write
from ezpz.distributed.world import get_hostname

StrPath = str | os.PathLike[str]


def get_nodes_from_hostfile(hostfile: StrPath) -> list[str]:
    """Return each host once, in the file's order."""
    return list(read_hostfile(Path(hostfile)).slots)


def write_hostfile_from_list_of_hosts(hosts: Iterable[str], hostfile: StrPath = "hostfile") -> Path:
    if get_rank() == 0:
        with atomic_write(Path(hostfile), is_durable=False) as partial:
            partial.write_text("".join(f"{host}\n" for host in hosts))
    return Path(hostfile)


def write_localhost_to_hostfile(hostfile: StrPath) -> Path:
    """Write this machine's name."""
    return write_hostfile_from_list_of_hosts([get_hostname()], hostfile)
