"""What History.update costs on 2 ranks, and how it grows with the ranks and with the steps."""

import os
import random
import resource
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from measure import finish, medians, verdict

import ezpz

CALLS, STEPS = 200, 1_000_000


def metrics() -> dict[str, float]:
    return {f"metric{n}": random.random() for n in range(10)}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def sockets() -> set[int]:
    links = Path("/proc/self/fd").iterdir()
    return {int(link.name) for link in links if "socket:" in os.path.realpath(link)}


def bytes_through(descriptor: int) -> int:
    """The kernel's count: tcpi_bytes_acked and tcpi_bytes_received."""
    with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
    return sum(struct.unpack_from("QQ", info, 120))


def traffic() -> tuple[int, float]:
    """Return the sockets that History opens on this rank, and its bytes in an update."""
    ezpz.setup_torch()
    ezpz.barrier()
    before, history = sockets(), ezpz.History(jsonl_path="many.jsonl")
    for _ in range(CALLS):
        history.update(metrics())
    own = sockets() - before
    sent = sum(map(bytes_through, own))
    ezpz.barrier()
    return len(own), sent / CALLS


def growth() -> None:
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from ranks import on_ranks

    few, many = ([*map(max, zip(*on_ranks(n, traffic), strict=True))] for n in (4, 32))
    for index, what in enumerate(("Sockets", "Bytes per update")):
        detail = f"{many[index]:,.0f}, to {few[index]:,.0f}"
        what += " on the busiest rank, 32 ranks to 4"
        verdict(what, detail, many[index] / few[index], 2.5, "x")


def on_a_pair() -> None:
    rank = ezpz.setup_torch()
    history, small = ezpz.History(jsonl_path="pair.jsonl"), torch.zeros(10)
    rows = [metrics() for _ in range(CALLS)]
    assert ("±" in history.update(rows[0])) == (rank == 0)
    update, reduce = medians(
        {
            "update": lambda: [history.update(row) for row in rows],
            "all_reduce": lambda: [dist.all_reduce(small) for _ in rows],
        },
        rounds=21,
    )
    ezpz.cleanup()
    if rank == 0:
        detail = f"{update / CALLS * 1e6:.0f} µs; a 10-element `all_reduce` "
        detail += f"{reduce / CALLS * 1e6:.0f} µs"
        verdict("`History.update`, 10 metrics", detail, update / reduce, 1.5, "x")


def a_million_steps() -> None:
    history = ezpz.History(jsonl_path="long.jsonl")
    rows = [metrics() for _ in range(CALLS)]
    before, tenths = resident_bytes(), []
    for _ in range(10):
        started = time.perf_counter()
        for step in range(STEPS // 10):
            history.update(rows[step % CALLS])
        tenths.append(time.perf_counter() - started)
    grown = resident_bytes() - before
    detail = f"{grown / 1e6:.0f} MB for 10 x {STEPS:,}"
    verdict("Memory per number", detail, grown / STEPS / 10, 12, " B")
    first, last = sorted(tenths[:3])[1], sorted(tenths[-3:])[1]
    detail = f"{first * 10:.0f} µs per update at first; {last * 10:.0f} µs at last"
    verdict("Slowdown over a million steps", detail, last / first, 1.25, "x")


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_a_pair()
        finish()
    os.environ["EZPZ_LOG_LEVEL"] = "WARNING"
    pair = subprocess.run(["ezpz", "launch", "-np", "2", sys.executable, __file__])
    growth()
    a_million_steps()
    if pair.returncode:
        sys.exit(pair.returncode)
    finish()
