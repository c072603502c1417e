"""Broadcasts on the test cluster, whole commands under srun. Needs root."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from measure import finish, report, verdict
from yeet_model import transfer_seconds

HERE, NAME, MIB = Path(__file__).parent, "ezpz-benchmark", 1 << 20
CLUSTER = [str(HERE.parent / "testcluster")]
PEERS = [sys.executable, str(HERE / "yeet_peers.py")]
YEET = ["ezpz", "yeet", "blob", "--dst", "/tmp/to", "--json"]
PEER_LIMIT = 6
"""Peers are stopped at this many times the time of one link."""

os.environ.update(TESTCLUSTER_NAME=NAME, TESTCLUSTER_SHARE=str(HERE.parents[1]))


def on(host: str, *argv: str) -> list[str]:
    return [*CLUSTER, "run", host, *argv]


@contextlib.contextmanager
def cluster(nodes: int, rate: str, size: int) -> Iterator[None]:
    with Path("blob").open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(size // MIB))
    subprocess.run([*CLUSTER, "down"], check=True)
    try:
        subprocess.run([*CLUSTER, "up", str(nodes), rate], check=True)
        # One job for all commands, so that none is charged for its allocation.
        subprocess.run(on("n1", "salloc", "--quiet", "--no-shell", f"-N{nodes}"), check=True)
        job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": f"n[1-{nodes}]"}
        os.environ.update(job)
        yield
    finally:
        for name in ("SLURM_JOB_ID", "SLURM_JOB_NODELIST"):
            os.environ.pop(name, None)
        subprocess.run([*CLUSTER, "down"], check=True)


def one_link() -> float:
    with subprocess.Popen(on("n2", *PEERS, "receive"), stdout=subprocess.PIPE) as receiver:
        assert receiver.stdout and receiver.stdout.readline()
        return float(subprocess.check_output(on("n1", *PEERS, "send", "blob", "n2")))


def yeet(
    *flags: str,
    cold: bool = True,
    meanwhile: Callable[[subprocess.Popen[bytes]], None] | None = None,
) -> tuple[float, dict]:
    if cold:
        subprocess.run(on("n1", "srun", "rm", "-rf", "/tmp/to", "/tmp/copy"), check=True)
    started = time.perf_counter()
    with subprocess.Popen(
        on("n1", *YEET, *flags), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        if meanwhile:
            meanwhile(run)
        output = run.communicate()[0]
    assert run.returncode == 0
    return time.perf_counter() - started, json.loads(output)


def peer(*argv: str, link: float) -> tuple[float, str]:
    """Return its seconds, and how it ended unless it finished."""
    started, limit = time.perf_counter(), f"{PEER_LIMIT * link:.0f}"
    result = subprocess.run(on("n1", "timeout", "-k5", limit, *argv), capture_output=True)
    outcome = {0: "", 124: ", stopped unfinished"}.get(result.returncode, ", failed")
    return time.perf_counter() - started, outcome


def compare(case: str, link: float) -> None:
    seconds, result = yeet("--via", "mpi")
    for tool, (taken, outcome) in {
        "ezpz yeet --via mpi": (seconds, "" if result["via"] == "mpi" else ", finished by TCP"),
        "MPI_Bcast": peer("srun", "--mpi=pmi2", *PEERS, "bcast", "blob", link=link),
        "sbcast --fanout=2": peer(
            "sbcast", "--force", "--fanout=2", "blob", "/tmp/copy", link=link
        ),
    }.items():
        bar = {"case": case, "tool": tool, "ratio": taken / link, "outcome": outcome}
        report(f"- `{tool}`", f"{taken / link:.2f}x{outcome}", f"{taken:.1f} s", bar=bar)


def agent_of(host: str) -> Path | None:
    for pid in subprocess.check_output(
        ["ip", "netns", "pids", f"{NAME}-{host}"], text=True
    ).split():
        with contextlib.suppress(OSError):
            if "ezpz.node.agent" in Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:5]:
                return Path("/proc", pid)
    return None


def kill_relay(_: object) -> None:
    time.sleep(5)
    os.kill(int(agent_of("n3").name), signal.SIGKILL)


def cut_relay(_: object) -> None:
    time.sleep(5)
    subprocess.run(["ip", "-n", f"{NAME}-switch", "link", "set", "port3", "down"], check=True)


def shaped(nodes: int, megabits: int, size: int, target: float | None) -> None:
    with cluster(nodes, f"{megabits}mbit", size):
        link = one_link()
        runs = [yeet()[0] for _ in range(3 if target else 1)]
        cold, warm = statistics.median(runs), yeet(cold=False)[0]
        what = f"{size // MIB} MiB to {nodes} nodes at {megabits} Mbit/s"
        detail = f"{cold:.1f} s, at worst {max(runs):.1f} s; one link {link:.1f} s"
        if target:
            bar = {"case": what, "tool": "ezpz yeet", "ratio": cold / link, "outcome": ""}
            verdict(
                f"**{what}**", detail, cold / link, target, "x", bar=bar, headline=f"{nodes} nodes"
            )
            compare(what, link)
        else:
            report(f"**{what}**", f"{cold / link:.2f}x", f"{cold:.1f} s; one link {link:.1f} s")
        # A warm run is the start and end of the agents, and nothing else.
        predicted = warm + transfer_seconds(size, nodes, size / link)
        detail = f"{predicted:.1f} s, of which start-up {warm:.1f} s"
        report("- The model's error", f"{predicted / cold - 1:+.0%}", detail)
        if nodes == 16:
            verdict("- Warm, to cold", f"{warm:.1f} s", warm / cold, 0.15, "x")
        for name, mishap in (("killed", kill_relay), ("cut off", cut_relay)) * (nodes == 16):
            seconds, result = yeet("--min-success-nodes", "15", meanwhile=mishap)
            assert list(result["failed"]) == ["n3"]
            verdict(
                f"- A relay {name} after 5 s, to undisturbed",
                f"{seconds:.1f} s",
                seconds / cold,
                2,
                "x",
            )


def unshaped() -> float:
    """Return the bytes per second between two nodes."""
    with cluster(2, "10gbit", size := 1024 * MIB):
        for place, device in (
            ("n1", "eth0"),
            ("n2", "eth0"),
            ("switch", "port1"),
            ("switch", "port2"),
        ):
            subprocess.run(
                ["tc", "-n", f"{NAME}-{place}", "qdisc", "del", "dev", device, "root"], check=True
            )
        seconds = statistics.median(yeet()[0] for _ in range(3))
        started = time.perf_counter()
        subprocess.run(on("n1", "cp", "blob", "/tmp/copy"), check=True)
        copy = time.perf_counter() - started
        rate, detail = f"{size / seconds / 1e6:.0f} MB/s", f"`cp` {size / copy / 1e6:.0f} MB/s"
        report("**1 GiB to 2 nodes, links not limited**", rate, detail)

        os.truncate("blob", 5_000_000_000)
        Path("hosts").write_text("n2\n")
        peaks = []

        def watch(run: subprocess.Popen[bytes]) -> None:
            while run.poll() is None:
                with contextlib.suppress(OSError, TypeError, IndexError):
                    status = (agent_of("n2") / "status").read_text()
                    peaks.append(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)
                time.sleep(0.2)

        yeet("--hostfile", "hosts", meanwhile=watch)
        verdict("- An agent's memory", "A 5 GB file", max(peaks), 100, " MB")
    return size / seconds


shaped(4, 100, 128 * MIB, None)
shaped(16, 100, 128 * MIB, 1.25)
shaped(64, 25, 32 * MIB, 1.5)
rate = unshaped()
for nodes in (4096, 10_000):
    seconds = transfer_seconds(8_000_000_000, nodes, rate)
    report(f"- Projected: 8 GB to {nodes:,} nodes", f"{seconds:.0f} s", "The model, at that rate")
finish()
