"""The gate for task.sh, under each shell that is /bin/sh at a known site, and repeated signals."""

import contextlib
import os
import subprocess
import sys
import threading
from signal import SIGTERM, SIGUSR1

import pytest

from ezpz.node import TASK_SCRIPT
from ezpz.node.ranks import RankStartBarrier, SignalDeduplicator


@pytest.mark.parametrize("shell", [["sh"], ["bash", "--posix"]], ids=" ".join)
@pytest.mark.parametrize("is_let_go", [True, False])
def test_a_task_runs_its_rank_or_ends_with_the_agent(tmp_path, shell, is_let_go):
    (folder := tmp_path / "runs/ID-0").mkdir(parents=True)
    (folder / "rank").write_text("touch ran; exit 3")
    argv = [*shell, TASK_SCRIPT, sys.executable, "TASK", "2", "60", tmp_path, "ID"]
    task = subprocess.Popen(argv, env=os.environ | {"TASK": "1"})
    try:
        with contextlib.closing(RankStartBarrier(folder)) as tasks:
            tasks.wait_for_tasks(1, threading.Event())
            if is_let_go:
                tasks.release_ranks()
                assert [tasks.reports.get(timeout=30) for _ in range(3)][-1] == ("exit", 1, 3)
        assert task.wait(30) == 0 and (tmp_path / "ran").exists() == is_let_go
    finally:
        task.kill()


@pytest.mark.parametrize(
    ("number", "arrivals", "delivered"),
    [
        (SIGUSR1, [("task", 0), ("cli", 1)], [True, False]),
        (SIGUSR1, [("cli", 0), ("task", 2)], [True, False]),
        (SIGUSR1, [("task", 0), ("task", 1)], [True, True]),
        (SIGUSR1, [("task", 0), ("cli", 10)], [True, True]),
        (SIGTERM, [("task", 0), ("cli", 1), ("task", 60)], [True, False, False]),
    ],
)
def test_a_signal_counts_once_by_however_many_routes(number, arrivals, delivered):
    copies = SignalDeduplicator()
    assert [copies.is_new(number, *arrival) for arrival in arrivals] == delivered
