"""The real CLI with 10,000 simulated nodes of 12 ranks: whom it blames, and what it costs."""

import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from measure import finish, verdict

PER_NODE, SPARES = 12, 100
RUNS, STARVED_RUNS = 10, 3
PRINTING_SECONDS, WATCHING_SECONDS = 10, 40
SCENARIOS = {
    "clean": "A clean run",
    "alike": "Every rank raises alike",
    "hang": "One rank hangs",
    "fails": "One node fails while all print",
}


class Run(NamedTuple):
    is_right: bool
    cpu_seconds: float
    megabytes: float


def host(node: int) -> str:
    return f"127.0.{node // 250 + 1}.{node % 250 + 1}"


def watch(
    argv: list[str], env: dict[str, str], core_share: float, notices: int
) -> tuple[int, float, float]:
    """Return the command's status, and the CPU seconds and peak memory of its own process."""
    with Path("stdout").open("wb") as stdout, Path("stderr").open("wb") as stderr:
        cli = subprocess.Popen(
            argv, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
    kilobytes = 0
    while not os.waitid(os.P_PID, cli.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{cli.pid}/status").read_text()):
            kilobytes = int(found[1])
        if notices and Path("stdout").stat().st_size:
            os.kill(cli.pid, signal.SIGUSR1)
            notices -= 1
        time.sleep(0.1 * core_share)
        if core_share < 1:
            os.kill(cli.pid, signal.SIGSTOP)
            time.sleep(0.1 * (1 - core_share))
            os.kill(cli.pid, signal.SIGCONT)
    fields = Path(f"/proc/{cli.pid}/stat").read_text().rpartition(")")[2].split()
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return cli.wait(), seconds, kilobytes * 1024 / 1e6


def nodes_totals() -> list[int]:
    """Return the lines that were printed, their checksum, and the notices that nodes got."""
    rows = (map(int, line.split()) for line in Path("printed").read_text().splitlines())
    return [sum(column) for column in zip(*rows, strict=True)]


def all_lines_arrived() -> bool:
    lines = checksum = 0
    for name in ("stdout", "stderr"):
        with Path(name).open("rb") as file:
            for line in file:
                if line.startswith(b"[12:00:00]"):
                    lines, checksum = lines + 1, checksum + zlib.crc32(line)
    return [lines, checksum] == nodes_totals()[:2]


def run(
    scenario: str, nodes: int, steps: int, retries: int, core_share: float = 1, notices: int = 0
) -> Run:
    """With a retry, the blamed nodes are replaced, and the second attempt ends well."""
    guilty = random.randrange(nodes * PER_NODE)
    if scenario == "fails":
        scenario = random.choice(["rank fails", "node is lost"])
    Path("hosts").write_text("".join(f"{host(node)}\n" for node in range(nodes + SPARES)))
    shutil.rmtree("logs", ignore_errors=True)
    Path("printed").write_text("")
    settings = {"SCALE_SCENARIO": scenario, "SCALE_STEPS": steps, "SCALE_GUILTY_RANK": guilty}
    env = os.environ | {name: str(value) for name, value in settings.items()}
    line = f"--hostfile hosts -nh {nodes} -ppn {PER_NODE} --launcher hydra --timeout 5 --auto-retry"
    line += f" --max-failover-retries={retries} --gpu none"  # The stand-ins have no GPUs.
    argv = ["ezpz", "launch", *line.split(), "true"]
    status, cpu_seconds, megabytes = watch(argv, env, core_share, notices)

    has_culprit = scenario in ("hang", "rank fails", "node is lost")
    blamed = next(Path("logs").glob("*/bad_nodes.txt")).read_text().split()
    said = Path("stderr").read_bytes()
    is_right = blamed == ([host(guilty // PER_NODE)] if has_culprit else []) and all_lines_arrived()
    is_right &= status == (1 if scenario == "alike" and not retries else 0)
    if scenario == "alike":
        count = f"{nodes * PER_NODE:,} ranks (0-{nodes * PER_NODE - 1}) printed this"
        is_right &= said.count(b"Traceback (") == 1 and count.encode() in said
    if not is_right:
        print(f"{scenario}, rank {guilty}: status {status}, blamed {len(blamed)}", file=sys.stderr)
        print(said[-3000:].decode(errors="replace"), file=sys.stderr)
    return Run(is_right, cpu_seconds, megabytes)


def measure_costs(nodes: int) -> list[Run]:
    cases = {"idle": 0, "alike": 0, "clean": PRINTING_SECONDS, "clean on stderr": PRINTING_SECONDS}
    cases["silent"] = WATCHING_SECONDS
    runs: dict[str, list[Run]] = {scenario: [] for scenario in cases}
    for _ in range(3):
        for scenario, steps in cases.items():
            runs[scenario].append(run(scenario, nodes, steps, retries=0))
    cpu = {name: statistics.median(one.cpu_seconds for one in own) for name, own in runs.items()}
    every = [one for own in runs.values() for one in own]
    assert all(one.is_right for one in every)

    verdict(f"**{nodes:,} nodes**: starting and ending", "CPU time", cpu["idle"], 3, " s")
    what = f"- {nodes * PER_NODE:,} tracebacks of 30 lines"
    verdict(what, "CPU time beyond that", cpu["alike"] - cpu["idle"], 3, " s")
    cores = (cpu["silent"] - cpu["idle"]) / WATCHING_SECONDS
    verdict("- Watching the steps", f"{WATCHING_SECONDS} s with no output", cores, 0.1, " cores")
    for scenario, stream in (("clean", "stdout"), ("clean on stderr", "stderr")):
        cores = (cpu[scenario] - cpu["idle"]) / PRINTING_SECONDS
        what = f"- A line a second from each rank, on {stream}"
        verdict(what, f"{PRINTING_SECONDS} lines each", cores, 1, " cores")
    return every


def count_wrong_blame(nodes: int, times: int, core_share: float) -> list[Run]:
    every = []
    for scenario, title in SCENARIOS.items():
        runs = [run(scenario, nodes, 2, retries=1, core_share=core_share) for _ in range(times)]
        starved = "" if core_share == 1 else ", at a fifth of a core"
        wrong = sum(not one.is_right for one in runs)
        verdict(f"- {title}{starved}", f"{times} runs", wrong, 0, " wrong")
        every += runs
    return every


def count_lost_signals(nodes: int, notices: int) -> None:
    assert run("clean", nodes, 15, retries=0, notices=notices).is_right
    lost = nodes * notices - nodes_totals()[2]
    what = f"**{nodes:,} nodes**: {notices} SIGUSR1s while all print"
    verdict(what, "Counted on every node", lost, 0, " lost")


def report_memory(runs: list[Run]) -> None:
    peak = max(one.megabytes for one in runs)
    verdict("- Peak memory", f"The highest of these {len(runs)} runs", peak, 200, " MB")


if "SCALE_HAS_OWN_NETWORK" not in os.environ:
    os.environ["SCALE_HAS_OWN_NETWORK"] = "1"
    unshare = ["unshare", "--net"] if os.getuid() == 0 else ["unshare", "--net", "--map-root-user"]
    script = 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"'
    os.execvp("unshare", [*unshare, "sh", "-c", script, "sh", sys.executable, *sys.argv])

Path("bin").mkdir(exist_ok=True)
nodes_script = Path(__file__).with_name("scale_nodes.py")
Path("bin/mpiexec").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{nodes_script}" "$@"\n')
Path("bin/mpiexec").chmod(0o755)
os.environ.update(PATH=f"{Path('bin').absolute()}:{os.environ['PATH']}", EZPZ_RETRY_DELAY="0.01")
os.environ["EZPZ_HOME"] = str(Path("home").absolute())

report_memory(measure_costs(1000))
count_lost_signals(5000, 80)
largest = measure_costs(10_000)
largest += count_wrong_blame(10_000, RUNS, core_share=1)
largest += count_wrong_blame(10_000, STARVED_RUNS, core_share=0.2)
report_memory(largest)
finish()
