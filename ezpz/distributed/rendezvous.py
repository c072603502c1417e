"""Agrees on MASTER_ADDR and MASTER_PORT under a launcher that does not export them."""

import contextlib
import hashlib
import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from ezpz.cluster.hosts import expand_hostlist
from ezpz.cluster.rank_env import started_by_mpi, started_by_srun
from ezpz.cluster.sites import detect_built_in_site
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write, make_private_folder
from ezpz.common.text import read_text
from ezpz.distributed import mpi

_FILE_WAIT_SECONDS = 300
_REMEDY = "start the program with `ezpz launch`, or export MASTER_ADDR and MASTER_PORT"


@contextlib.contextmanager
def agree_on_master_address(
    rank: int, size: int, local_size: int, port: int | str | None, timeout: float
) -> Iterator[tuple[str, str]]:
    """Yield MASTER_ADDR and MASTER_PORT, alike on all ranks, for the block to connect them with."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT") or port
    one_node = local_size == size
    step_nodes = os.environ.get("SLURM_STEP_NODELIST") if started_by_srun(os.environ) else None
    if port and (host or one_node):
        yield host or "127.0.0.1", str(port)
    elif step_nodes:
        job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
        yield host or expand_hostlist(step_nodes)[0], str(port or 20000 + (job * 97 + step) % 12000)
    else:
        offer = host or ("127.0.0.1" if one_node else _own_address()), str(port or free_port())
        mpi_world = None if one_node else mpi.mpi_world_communicator()
        if mpi_world is not None:
            yield mpi_world.bcast(offer)
        else:
            with _through_file(offer, rank, one_node, min(timeout, _FILE_WAIT_SECONDS)) as agreed:
                yield agreed


def free_port() -> int:
    """Return a TCP port that nothing on this machine uses now."""
    with socket.create_server(("", 0)) as probe:
        return int(probe.getsockname()[1])


def _own_address() -> str:
    host = socket.gethostname()
    site = detect_built_in_site(host, os.environ)
    return host.partition(".")[0] + site.fabric.domain if site and site.fabric.domain else host


@contextlib.contextmanager
def _through_file(
    offer: tuple[str, str], rank: int, one_node: bool, timeout: float
) -> Iterator[tuple[str, str]]:
    folder = make_private_folder("/tmp") if one_node else Path.cwd()
    name = hashlib.sha256(_launch_identity(one_node).encode()).hexdigest()[:16]
    file = folder / f".ezpz-rendezvous-{name}"
    if rank == 0:
        with atomic_write(file, is_durable=False) as partial:
            partial.write_text(" ".join(offer))
        try:
            yield offer
        finally:
            file.unlink()
        return
    deadline = time.monotonic() + timeout
    while not file.exists():
        if time.monotonic() > deadline:
            raise EzpzError(f"rank 0 wrote no address to {file} in {timeout:g} s; {_REMEDY}")
        time.sleep(0.05)
    host, port = read_text(file).split()
    yield host, port


def _launch_identity(one_node: bool) -> str:
    """Return a text that all ranks of this launch share, and no other launch does."""
    names = ("PALS_APID", "PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri")
    if any(name in os.environ for name in names):
        return " ".join(os.environ.get(name, "") for name in names)
    # Hydra tells only its proxies, the ranks' ancestors, where mpiexec listens.
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1:
            arguments = Path(f"/proc/{pid}/cmdline").read_bytes()
            if match := re.search(rb"--control-port\0([^\0]+)", arguments):
                return match[1].decode()
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    if one_node and started_by_mpi(os.environ):
        return f"parent {os.getppid()}"
    raise EzpzError(f"the ranks have no way to find each other; {_REMEDY}")
