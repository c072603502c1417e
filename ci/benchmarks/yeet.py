"""Broadcasts on the test cluster, whole commands under srun. Needs root."""

import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from measure import finish, report, verdict
from nodes import NAME, ROOT, cluster, on, seen_from, set_rate, traffic

sys.path.append(str(ROOT / "tests"))
from simulated_broadcast import Broadcast, Scenario, uneven

HERE, MIB = Path(__file__).parent, 1 << 20
PEERS = [sys.executable, str(HERE / "yeet_peers.py")]
YEET = ["ezpz", "yeet", "blob", "--dst", "/tmp/to", "--json"]
TARGET = "/tmp/to/blob"
PEER_LIMIT = 6
"""Peers are stopped at this many times the time of one link."""


def make_blob(size: int) -> None:
    with Path("blob").open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(size // MIB))


def one_link() -> float:
    with subprocess.Popen(on("n2", *PEERS, "receive"), stdout=subprocess.PIPE) as receiver:
        assert receiver.stdout and receiver.stdout.readline()
        return float(subprocess.check_output(on("n1", *PEERS, "send", "blob", "n2")))


def wipe() -> None:
    subprocess.run(on("n1", "srun", "rm", "-rf", "/tmp/to", "/tmp/copy"), check=True)


def yeet(
    *flags: str,
    cold: bool = True,
    meanwhile: Callable[[subprocess.Popen[bytes]], None] | None = None,
) -> tuple[float, dict]:
    if cold:
        wipe()
    started = time.perf_counter()
    with (
        Path("stderr").open("w") as stderr,
        subprocess.Popen(on("n1", *YEET, *flags), stdout=subprocess.PIPE, stderr=stderr) as run,
    ):
        if meanwhile:
            meanwhile(run)
        output = run.communicate()[0]
    assert run.returncode == 0, Path("stderr").read_text()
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


def written(numbers: Sequence[int], path: str) -> list[float]:
    return [seen_from(number, path).stat().st_ctime for number in numbers]


def check_simulator(link: float, slow: Sequence[int] = ()) -> str:
    """Replay the run that has just ended, from the moments at which its agents were ready."""
    ready = written(range(1, 17), "/tmp/to/.ezpz-yeet-0/blob/identity")
    healthy = [number for number in range(1, 17) if number not in slow]
    real = [end - ready[n - 1] for n, end in zip(healthy, written(healthy, TARGET), strict=True)]
    shares, starts = {number - 1: 0.1 for number in slow}, [time - min(ready) for time in ready]
    scenario = Scenario(starts, link_seconds=link, slow_down=shares, slow_up=shares)
    error = max(Broadcast(scenario).run().ratios()) * link / max(real) - 1
    return f"the simulator is off by {error:+.0%}"


def with_late_starts(name: str, delays: Sequence[float], link: float) -> None:
    """Slurm holds each node's task back."""
    cases = "".join(f"n{number}) sleep {delay};; " for number, delay in enumerate(delays, 1))
    script = f"#!/bin/sh\ncase $SLURMD_NODENAME in {cases}esac\ntouch /tmp/started\n"
    (prolog := Path("prolog").absolute()).write_text(script)
    prolog.chmod(0o755)
    wipe()
    numbers = range(1, len(delays) + 1)
    before, os.environ["SLURM_TASK_PROLOG"] = [traffic(n)[1] for n in numbers], str(prolog)
    size = yeet(cold=False)[1]["bytes"]
    del os.environ["SLURM_TASK_PROLOG"]
    starts = written(numbers, "/tmp/started")
    ratios = [(end - at) / link for at, end in zip(starts, written(numbers, TARGET), strict=True)]
    copies = max(traffic(n)[1] - sent for n, sent in zip(numbers, before, strict=True)) / size
    detail = f"The slowest, from its own start; {check_simulator(link)}"
    verdict(f"- {name}", detail, max(ratios), 1.5, "x")
    verdict("- - The last to start", "", ratios[starts.index(max(starts))], 1.3, "x")
    verdict("- - Copies from one node", "With the packets' headers", copies, 2.2, "")


def with_slow_nodes(slow: Sequence[int], link: float) -> None:
    def until_only_they_are_left(_: object) -> None:
        while "Only slow nodes" not in Path("stderr").read_text():
            time.sleep(0.2)
        for number in slow:
            set_rate(number, "100mbit")

    wipe()
    for number in slow:
        set_rate(number, "10mbit")
    started = time.time()
    yeet(cold=False, meanwhile=until_only_they_are_left)
    seconds = max(written([n for n in range(1, 17) if n not in slow], TARGET)) - started
    what = (
        f"- The others, with {', '.join(f'n{number}' for number in slow)} at a tenth of the speed"
    )
    verdict(what, f"{seconds:.1f} s; {check_simulator(link, slow)}", seconds / link, 1.5, "x")


def disturbed(link: float, undisturbed: float) -> None:
    with_late_starts("One node 3 s before the rest", [3, 0, *[3] * 14], link)
    with_late_starts("Starts in bursts at 0, 3, 6 and 10 s", [0, 3, 6, 10] * 4, link)
    with_late_starts("One start a second", range(16), link)
    with_slow_nodes([2], link)
    with_slow_nodes([2, 3, 10], link)
    for name, mishap in (("killed", kill_relay), ("cut off", cut_relay)):
        seconds, result = yeet("--min-success-nodes", "15", meanwhile=mishap)
        assert list(result["failed"]) == ["n3"]
        what = f"- A relay {name} after 5 s, to undisturbed"
        verdict(what, f"{seconds:.1f} s", seconds / undisturbed, 2, "x")


def shaped(nodes: int, megabits: int, size: int, target: float) -> None:
    make_blob(size)
    with cluster(nodes, f"{megabits}mbit"):
        link = one_link()
        runs = [yeet()[0] for _ in range(3)]
        cold = statistics.median(runs)
        what = f"{size // MIB} MiB to {nodes} nodes at {megabits} Mbit/s"
        detail = f"{cold:.1f} s, at worst {max(runs):.1f} s; one link {link:.1f} s"
        detail += f"; {check_simulator(link)}" if nodes == 16 else ""
        bar = {"case": what, "tool": "ezpz yeet", "ratio": cold / link, "outcome": ""}
        verdict(f"**{what}**", detail, cold / link, target, "x", bar=bar, headline=f"{nodes} nodes")
        warm = yeet(cold=False)[0]
        report("- Warm, to cold", f"{warm / cold:.2f}x", f"{warm:.1f} s")
        compare(what, link)
        if nodes == 16:
            disturbed(link, cold)


def simulated(nodes: int) -> None:
    broadcast = Broadcast(uneven(nodes, random.Random(0))).run()
    named = broadcast.delivery.slow.keys() & {f"n{node}" for node in broadcast.scenario.slow_down}
    detail = (
        f"The slowest healthy node, from its own start; {len(named)} of "
        f"{len(broadcast.scenario.slow_down)} slow ones named, and "
        f"{len(broadcast.delivery.slow) - len(named)} others"
    )
    verdict(f"**Simulated: {nodes:,} uneven nodes**", detail, max(broadcast.ratios()), 1.5, "x")


def cost_of(action: Callable[[], object]) -> tuple[float, float]:
    """Return the whole machine's CPU seconds, the kernel's included, and the time."""

    def busy() -> float:
        user, nice, system, _, _, irq, softirq = Path("/proc/stat").read_text().split()[1:8]
        return sum(map(int, (user, nice, system, irq, softirq))) / os.sysconf("SC_CLK_TCK")

    wipe()
    before, started = busy(), time.perf_counter()
    action()
    return busy() - before, time.perf_counter() - started


def unshaped(nodes: int, size: int) -> None:
    make_blob(size)
    relay = on("n1", "srun", *PEERS, "relay", "blob")
    with cluster(nodes, "10gbit"):
        for number in range(1, nodes + 1):
            set_rate(number, None)
        actions = (lambda: yeet(cold=False), lambda: subprocess.run(relay, check=True))
        rounds = [[cost_of(action) for action in actions] for _ in range(5)]
        ours, bare = (statistics.median(one[side][0] for one in rounds) for side in (0, 1))
        rate = size / statistics.median(one[0][1] for one in rounds) / 1e6
        report(f"**{size // MIB:,} MiB to {nodes} nodes, links not limited**", f"{rate:.0f} MB/s")
        gigabytes = nodes * size / 1e9
        detail = f"{ours / gigabytes:.2f} s for each GB delivered, to {bare / gigabytes:.2f} s"
        verdict("- CPU, to a bare relay with SHA-256", detail, ours / bare, 1.1, "x")


def memory() -> None:
    with cluster(2, "10gbit"):
        small, large = (peak_memory(size) for size in (500_000_000, 5_000_000_000))
    verdict("**An agent's memory**", f"A 5 GB file; {small:.3g} MB for 0.5 GB", large, 100, " MB")


def peak_memory(size: int) -> float:
    os.truncate("blob", size)
    Path("hosts").write_text("n2\n")
    peaks = []

    def watch(run: subprocess.Popen[bytes]) -> None:
        while run.poll() is None:
            with contextlib.suppress(OSError, TypeError, IndexError):
                status = (agent_of("n2") / "status").read_text()
                peaks.append(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)
            time.sleep(0.1)

    yeet("--hostfile", "hosts", meanwhile=watch)
    return max(peaks)


if __name__ == "__main__":
    shaped(16, 100, 128 * MIB, 1.1)
    shaped(64, 25, 32 * MIB, 1.5)
    simulated(10_000)
    unshaped(4, 1024 * MIB)
    unshaped(2, 4096 * MIB)
    memory()
    finish()
