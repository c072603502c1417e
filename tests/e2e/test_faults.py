"""`ezpz.steps` on the test cluster, hit from outside by kills, lost nodes, hangs and wall times."""

import collections
import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from support import BIN, CLUSTER, EZPZ, ROOT, run, started, wait_for

STEPS = 24
FAULTS = ("killed rank", "lost node", "hang", "warning", "wall time")
_unbroken = {}


class Training:
    """One run of logged_training.py, on two nodes of a job that has two spares."""

    def __init__(self, on_node, folder, kind, seconds, launcher="srun", steps=STEPS):
        self.on_node, self.folder, self.launcher = on_node, Path(folder), launcher
        self.words = [shutil.copy(ROOT / "tests/logged_training.py", "."), folder, kind, steps]
        self.words.append(seconds)

    def job(self, *flags):
        if self.launcher == "srun":
            before = ["salloc", "--quiet", "--no-kill", "-N4", "--mincpus=4", "--time=2"]
        else:
            Path("nodefile").write_text("n1\nn2\nn3\nn4\n")
            nodefile, path = Path("nodefile").absolute(), f"{BIN}:{os.environ['PATH']}"
            before = ["env", f"PATH={path}", "PBS_JOBID=1.x", f"PBS_NODEFILE={nodefile}"]
        launch = [EZPZ, "launch", "--launcher", self.launcher, "--image", "ezpz:cpu", "-nh", 2]
        return started(*self.on_node("n1"), *before, *launch, *flags, "python3", *self.words)

    def log(self, rank):
        path = self.folder / f"steps-{rank}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return list(map(json.loads, lines))

    def results(self):
        return [json.loads((self.folder / f"result-{rank}").read_text()) for rank in range(2)]

    def wait_for_steps(self, count, rank):
        """Wait until a rank has begun so many more steps, and return the facts of its last."""
        wanted = len(self.log(rank)) + count
        return wait_for(lambda: len(log := self.log(rank)) >= wanted and log)[-1]

    def wait_for_a_save(self, facts, where):
        """Return at once when a save is seen half done, to memory or to disk."""
        folder, pattern = self.folder / "checkpoints", ".partial-step-?*"
        if where == "memory":
            folder, pattern = Path(f"/proc/{facts['pid']}/root{facts['memory']}"), "*/unfinished-*"
        deadline = time.monotonic() + 60
        while not any(folder.glob(pattern)):
            assert time.monotonic() < deadline, "no save was seen"


def processes_of_the_launch(*nodes):
    """Return the agents, containers and ranks on these nodes. Each has its node's position."""
    found = []
    for node in nodes:
        for pid in run("ip", "netns", "pids", f"{CLUSTER}-{node}").stdout.split():
            with contextlib.suppress(OSError):
                if b"\0GROUP_RANK=" in Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(int(pid))
    return found


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def launchs_own_process(host):
    for pid in run("ip", "netns", "pids", f"{CLUSTER}-{host}").stdout.split():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_text().split("\0")[1:3] == [str(EZPZ), "launch"]:
                return int(pid)
    raise AssertionError("ezpz has ended")


def strike(training, fault, facts, moment):
    """Wait for `moment()`, and then hit the rank that these facts are of, its node or its job."""
    if fault == "lost node":
        victims = processes_of_the_launch(facts["host"])
        moment()
        send(victims, signal.SIGKILL)
        run(*training.on_node(facts["host"]), "rm", "-rf", facts["memory"])
    elif fault in ("warning", "wall time"):
        cli, ranks = launchs_own_process("n1"), processes_of_the_launch("n1", "n2", "n3", "n4")
        moment()
        if fault == "warning":
            send([cli], signal.SIGUSR1)
        else:  # The scheduler's SIGTERM starts a save, which its SIGKILL may cut short.
            send([cli, *ranks], signal.SIGTERM)
            time.sleep(random.Random(facts["step"]).uniform(0, 0.3))
            send([cli, *ranks], signal.SIGKILL)
    else:
        moment()
        send([facts["pid"]], signal.SIGKILL if fault == "killed rank" else signal.SIGSTOP)


def unbroken_results(on_node, kind, steps=STEPS):
    if (kind, steps) not in _unbroken:
        training = Training(on_node, "unbroken", kind, 0, steps=steps)
        with training.job() as job:
            assert job.wait(300) == 0
        _unbroken[kind, steps] = training.results()
    return _unbroken[kind, steps]


def require_like_unbroken(training, expected):
    assert training.results() == expected
    for rank, result in enumerate(expected):
        assert all(row["samples"] == result["samples"][row["step"]] for row in training.log(rank))


def memory_files(on_node):
    find = ["find", "/dev/shm", "-path", "*/memory/*"]
    return [run(*on_node(f"n{number}"), *find, status=None).stdout for number in range(1, 5)]


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(50))
def test_a_run_that_is_hit_ends_like_an_unbroken_one(on_node, seed):
    choose, fault = random.Random(seed), FAULTS[seed % 5]
    kind, launcher = choose.choice(["fsdp", "ddp"]), choose.choice(["srun", "srun", "hydra"])
    expected = unbroken_results(on_node, kind)
    training = Training(on_node, "run", kind, 0.15, launcher)
    retries = ["--auto-retry"]
    if fault != "lost node" and choose.random() < 0.5:
        retries = ["--retries", 2]
    # ezpz itself runs on the first node, and a run that loses that one needs another job.
    rank = 1 if fault == "lost node" else choose.randrange(2)
    during, pause = choose.choice(["step", "step", "memory", "disk"]), choose.uniform(0, 0.2)
    print(fault, "during", during, kind, launcher, retries)
    with training.job(*retries, *["--timeout", 5] * (fault == "hang")) as job:
        facts = training.wait_for_steps(choose.randint(1, 11), rank)
        if during == "step":
            strike(training, fault, facts, lambda: time.sleep(pause))
        else:
            strike(training, fault, facts, lambda: training.wait_for_a_save(facts, during))
        status = job.wait(300)
    if fault in ("warning", "wall time"):
        wait_for(lambda: not processes_of_the_launch("n1", "n2", "n3", "n4"))
        assert not (training.folder / "result-0").exists()
        with training.job(*retries) as job:
            status = job.wait(300)
    assert status == 0
    require_like_unbroken(training, expected)
    assert len({row["pid"] for row in training.log(rank)}) == 2
    if fault == "warning":
        assert [row["step"] for row in training.log(rank)] == [*range(STEPS)]
    assert memory_files(on_node) == [""] * 4


@pytest.mark.parametrize(
    "faults",
    [
        ["lost node"],
        pytest.param(["killed rank", "killed rank", "hang"], marks=pytest.mark.heavy),
        pytest.param(["lost node", "killed rank"], marks=pytest.mark.heavy),
    ],
    ids=", ".join,
)
def test_a_fault_costs_at_most_two_steps(on_node, faults):
    steps = 6 * len(faults) + 1
    training = Training(on_node, "run", "fsdp", 0.5, steps=steps)
    retries = ["--auto-retry"] if "lost node" in faults else ["--retries", 3, "--timeout", 5]
    with training.job(*retries) as job:
        for number, fault in enumerate(faults):
            facts = training.wait_for_steps(4, rank=1)
            strike(training, fault, facts, lambda: time.sleep(0.15 * number))  # noqa: B023
        assert job.wait(300) == 0
    output, by_attempt = Path("output").read_text(), collections.defaultdict(list)
    for row in training.log(0):
        by_attempt[row["pid"]].append(row["step"])
    attempts = list(by_attempt.values())
    redone = [last[-1] + 1 - then[0] for last, then in itertools.pairwise(attempts)]
    assert len(redone) == output.count("from memory") == len(faults)
    assert ("1 of 2 ranks had it from a peer" in output) == ("lost node" in faults)
    assert memory_files(on_node) == [""] * 4
    if len(faults) > 1:  # Only the heavy tests have the machine to themselves.
        assert all(0 <= count <= 2 for count in redone), redone
        require_like_unbroken(training, unbroken_results(on_node, "fsdp", steps))
