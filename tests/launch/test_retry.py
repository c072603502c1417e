"""The loop of `--auto-retry`, around attempts whose results are given."""

import signal
from pathlib import Path

import pytest
from plans import prepared, slurm

from ezpz.launch.console import LaunchLog
from ezpz.launch.diagnosis import LaunchOutcome, NodesFailed
from ezpz.launch.kept_nodes import KeptNodes
from ezpz.launch.request import RankCounts, RunOptions
from ezpz.launch.retry import LaunchRetrier

N2_FAILED = LaunchOutcome(3, "why", "rank", ["n2"], made_progress=True)


def auto_retry(*results, notice=0):
    """Return the outcome, the number, hosts and spares of each attempt, and the last line."""
    results, attempts, lines = list(results), [], []

    def run_once(attempt, log, hosts, spares):
        attempts.append((attempt, " ".join(hosts), len(spares)))
        log.write_to_files(f"on {hosts[-1]}")
        if isinstance(results[0], Exception):
            raise results.pop(0)
        return results.pop(0)

    env = {"EZPZ_RETRY_DELAY": "0.001"}
    launch = prepared(slurm("n[1-4]"), counts=RankCounts(nodes=2), variables=env)
    options, log = RunOptions(auto_retry=True), LaunchLog(on_message=lines.append)
    retrier = LaunchRetrier(run_once, lambda: notice, KeptNodes("id", log), launch, options, log)
    return retrier.run(), attempts, lines[-1]


def test_spares_replace_nodes_and_a_failed_start_costs_no_attempt():
    outcome, attempts, last = auto_retry(N2_FAILED, NodesFailed("down", ["n3"]), LaunchOutcome(0))
    assert attempts == [(0, "n1 n2", 2), (1, "n1 n3", 1), (1, "n1 n4", 0)]
    assert (outcome.status, last) == (0, "[auto-retry] FAILOVER STOP: success")
    assert {file.name: file.read_text() for file in Path("logs/failover-1").iterdir()} == {
        "active.hostfile": "n1\nn4\n",
        "bad_nodes.txt": "n2\nn3\n",
        "attempt-1.log": "[ezpz] on n2\n",
        "attempt-2.log": "[ezpz] on n3\n[ezpz] on n4\n",
    }


def test_the_walltime_warning_leaves_the_retry_to_the_next_job():
    outcome, _, last = auto_retry(N2_FAILED, notice=signal.SIGUSR1)
    assert (outcome.status, outcome.notice) == (3, signal.SIGUSR1) and last.endswith("walltime")


def test_ctrl_c_ends_it_with_130():
    outcome, _, last = auto_retry(N2_FAILED._replace(signal=signal.SIGINT))
    assert outcome.status == 130 and last.endswith("interrupted")


@pytest.mark.parametrize("error", [NodesFailed("all", ["n1", "n2"]), NodesFailed("x", ["n1"], 127)])
def test_a_start_that_no_spare_can_mend_is_not_repeated(error):
    with pytest.raises(NodesFailed):
        auto_retry(error)
