"""What a killed rank costs under ezpz, torchrun and NVIDIA's ft_launcher. Needs root.

RESTART_MINUTES sets the length of the run with a fault a minute, which is 10 by default.
"""

import contextlib
import itertools
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from measure import finish, report, verdict
from nodes import cluster, on

MINUTES = int(os.environ.get("RESTART_MINUTES", "10"))
STEP_SECONDS, KILLS, SWAPS, SAVE_EVERY = 0.5, 11, 5, 4
FT_PACKAGES = ("nvidia-resiliency-ext==0.4.1", "psutil", "nvidia-ml-py", "defusedxml")
# A step sleeps, as if it waited for a GPU, so that several jobs can share two cores.
TRAIN = """
import os, signal, sys, time, ezpz, torch
rank = ezpz.setup_torch()
model = ezpz.wrap_model(torch.nn.Linear(256, 256), use_fsdp=False)
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(512, 256, generator=torch.Generator().manual_seed(0))
sampler = torch.utils.data.DistributedSampler(data)
loader = torch.utils.data.DataLoader(data, batch_size=8, sampler=sampler)
log, saving = open(f"steps{rank}", "a", buffering=1), {"save_every": int(sys.argv[2]) or None}
for step, batch in ezpz.steps("checkpoints", model, optimizer, loader, total=10**6, **saving):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The peers would wait while it tries to save.
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    log.write(f"{step} {os.getpid()} {time.time()}\\n")
    time.sleep(float(sys.argv[1]))
"""
ELASTIC = ("--standalone", "--nproc-per-node=2", "--max-restarts=999", "--monitor-interval=0.1")
LAUNCHERS = {
    "ezpz": ("ezpz", "launch", "-np", "2", "--retries", "999", "--", "python3"),
    "torchrun": ("torchrun", *ELASTIC),
    "ft_launcher": (
        *("env", f"PYTHONPATH={Path('ft').absolute()}", str(Path("ft/bin/ft_launcher").absolute())),
        *(*ELASTIC, "--ignore-missing-fault-tol-cfg"),
    ),
}


class Step(NamedTuple):
    number: int
    pid: int
    time: float


class Job(NamedTuple):
    folder: Path
    process: subprocess.Popen[bytes]

    def steps(self, rank: int = 0) -> list[Step]:
        file = self.folder / f"steps{rank}"
        rows = map(str.split, file.read_text().split("\n")[:-1] if file.exists() else ())
        return [Step(int(number), int(pid), float(moment)) for number, pid, moment in rows]

    def wait_for_steps(self, count: int, rank: int = 0, not_by: int = 0) -> list[Step]:
        """Wait until the rank's latest process has taken so many steps, and return its steps."""
        deadline = time.monotonic() + 180
        while self.process.poll() is None and time.monotonic() < deadline:
            steps = self.steps(rank)
            own = [step for step in steps if step.pid == steps[-1].pid != not_by]
            if len(own) >= count:
                return own
            time.sleep(0.25)
        sys.exit(f"{self.folder} does not train:\n{(self.folder / 'output').read_text()[-3000:]}")

    def kill(self, rank: int) -> float:
        """Kill a rank at a random moment of a step, and return the seconds until its next step."""
        pid, other = (self.wait_for_steps(2, one)[-1].pid for one in (rank, 1 - rank))
        time.sleep(random.uniform(0, STEP_SECONDS))
        killed = time.time()
        os.kill(pid, signal.SIGKILL)
        self.wait_for_steps(1, 1 - rank, not_by=other)
        return self.wait_for_steps(1, rank, not_by=pid)[0].time - killed


@contextlib.contextmanager
def training(name: str, launcher: Sequence[str], save_every: int) -> Iterator[Job]:
    (folder := Path(name)).mkdir()
    (folder / "train.py").write_text(TRAIN)
    argv = [*launcher, "train.py", str(STEP_SECONDS), str(save_every)]
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(
            argv, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as process,
    ):
        try:
            job = Job(folder, process)
            job.wait_for_steps(SAVE_EVERY + 2)
            yield job
        finally:
            process.terminate()


def seconds_to_save(steps: Sequence[Step]) -> float:
    gaps: dict[bool, list[float]] = {True: [], False: []}
    for before, after in itertools.pairwise(steps):
        if before.pid == after.pid:
            gaps[after.number % SAVE_EVERY == 0].append(after.time - before.time)
    return max(0, statistics.median(gaps[True]) - statistics.median(gaps[False]))


def time_restarts() -> float:
    """Kill a rank of each job in turn. Return the seconds that a save to disk has taken."""
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(training(f"kills-{name}", launcher, SAVE_EVERY))
            for name, launcher in LAUNCHERS.items()
        }
        seconds: dict[str, list[float]] = {name: [] for name in jobs}
        for round_ in range(KILLS):
            for name in random.sample(list(jobs), len(jobs)):
                seconds[name].append(jobs[name].kill(rank=round_ % 2))
    ours, torchrun, nvidia = map(statistics.median, seconds.values())
    detail = f"{ours:.2f} s; torchrun {torchrun:.2f} s; `ft_launcher` {nvidia:.2f} s"
    what = "From a kill to the next step, to the faster peer"
    verdict(what, detail, ours / min(torchrun, nvidia), 1, "x")
    return seconds_to_save(jobs["torchrun"].steps())


def time_swaps() -> None:
    line = ("ezpz", "launch", "--image", "ezpz:cpu", "-nh", "2", "-ppn", "1")
    seconds = {}
    for name, flags, spares in (("same", ["--retries=99"], 0), ("swap", ["--auto-retry"], SWAPS)):
        launcher = on("n1", *line, *flags, "--", "python3")
        with cluster(2 + spares, "10gbit"), training(name, launcher, SAVE_EVERY) as job:
            job.wait_for_steps(10 * spares + 1)  # The spares get the image meanwhile.
            seconds[name] = statistics.median(job.kill(n % 2) for n in range(SWAPS))
    detail = f"2 nodes in an image under srun; on the same nodes {seconds['same']:.2f} s"
    report(
        "From a kill to the next step, with a spare swapped in", f"{seconds['swap']:.2f} s", detail
    )


def measure_shares(save_seconds: float) -> None:
    """Run the jobs side by side, each with a fault a minute, and 20 s between any two faults."""
    # Young's interval is the best for a job that has only the disk. ezpz chooses for itself.
    best = max(1, round(math.sqrt(2 * save_seconds * 60) / STEP_SECONDS))
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(training(f"share-{name}", launcher, best * (name != "ezpz")))
            for name, launcher in LAUNCHERS.items()
        ]
        began, before = time.time(), [job.steps()[-1].number for job in jobs]
        for fault in range(3 * MINUTES):
            time.sleep(max(0, began + 20 * fault + random.uniform(1, 5) - time.time()))
            jobs[fault % 3].kill(rank=fault % 2)
        time.sleep(max(0, began + 60 * MINUTES - time.time()))
        kept = [job.steps()[-1].number - first for job, first in zip(jobs, before, strict=True)]
        seconds = time.time() - began
    ours, torchrun, nvidia = (100 * steps * STEP_SECONDS / seconds for steps in kept)
    peers = f"torchrun {torchrun:.1f}% and `ft_launcher` {nvidia:.1f}%, saving every {best} steps"
    what = f"Time lost to a fault a minute, in {MINUTES} min"
    verdict(what, f"{ours:.1f}% trains; {peers}", 100 - ours, 10, "%")


# Its requirements would replace the installed torch.
install = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target=ft", *FT_PACKAGES]
subprocess.run(install, check=True)
measure_shares(time_restarts())
time_swaps()
finish()
