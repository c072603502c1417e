"""Which nodes are blamed for a failure, and what `--auto-retry` then decides."""

import os
import random
import signal
from pathlib import Path

import pytest

from ezpz.common.errors import EzpzError
from ezpz.control.messages import RanksByStack
from ezpz.launch.diagnosis import (
    FailoverPolicy,
    FailureEvidence,
    FailureSymptom,
    LaunchOutcome,
    RankError,
    RetryBackoff,
    RunningJob,
    diagnose_failure,
)
from ezpz.launch.hangs import HangInvestigation, Holdup, Stall
from ezpz.launch.retry import FailoverLogDir

HOSTS = ["n1", "n2", "n3", "n4"]


def diagnose(failing, message="RuntimeError: ECC error", nodes=8):
    """Diagnose a job in which the first of these nodes failed, and the rest of them alike."""
    hosts, error = [f"n{node}" for node in range(nodes)], RankError(1, message)
    errors = {node: {error if node in failing else RankError(None, "")} for node in range(nodes)}
    first = LaunchOutcome(1, "why", "rank", [hosts[failing[0]]], rank_error=error)
    return diagnose_failure(RunningJob(hosts, 1, 1), FailureEvidence(first, [], errors))


def test_a_symptom_is_the_same_whichever_of_its_nodes_fails_first():
    assert diagnose([6, 7]).symptom == diagnose([7, 6]).symptom
    assert diagnose([6, 7]).symptom != diagnose([6, 7], "KeyError: 'loss'").symptom


def test_bad_neighbours_that_move_up_into_one_place_are_not_one_symptom():
    assert len({diagnose(failing).symptom for failing in ([2, 3, 4], [2, 3], [2])}) == 3


def test_no_node_is_blamed_if_more_than_half_and_more_than_one_fail_alike():
    assert diagnose(range(5)).blamed == ()
    assert diagnose(range(4)).blamed == diagnose([0], nodes=1).blamed == ["n0"]


def test_a_port_that_the_ranks_own_parent_holds_is_no_nodes_fault():
    outcome = diagnose([0], "torch.distributed.DistNetworkError: name: EADDRINUSE")
    assert not outcome.blamed and outcome.failure.endswith("add --per-node")


@pytest.mark.parametrize(("running", "odd"), [(0b010, 1), (0b011, 2)])
def test_where_some_wait_for_ranks_that_have_ended_the_fewer_are_odd(running, odd):
    stall = Stall("no progress", Holdup(has_waiting_ranks=True))
    outcome = HangInvestigation(RunningJob(["n1"], 3, 3), stall).conclude({0: running}).outcome
    assert outcome.failure.endswith(f"the odd one out is rank {odd} on n1") and not outcome.blamed


def test_a_rank_with_no_stack_is_the_odd_one():
    hang = HangInvestigation(RunningJob(["n1", "n2"], 2, 2), Stall("no output"))
    hang.add_stacks(0, RanksByStack({"  a\n": [0, 1]}))
    hang.add_stacks(1, RanksByStack({"  a\n": [3]}))
    outcome, _, report, _ = hang.conclude({0: 0b11, 1: 0b11})
    assert outcome.blamed == ["n2"] and "rank 2 on n2:\n  (no stack" in report
    outcome = hang.conclude({0: 0b11}).outcome
    assert not outcome.blamed and outcome.failure.endswith("had already ended, with 0")


def failed(*blamed, cause="rank", what=None, made_progress=True, **more):
    symptom = FailureSymptom(frozenset({0}), what) if what else None
    return LaunchOutcome(
        1, "why", cause, blamed, made_progress=made_progress, symptom=symptom, **more
    )


@pytest.mark.parametrize(
    ("outcomes", "why", "bad", "limits"),
    [
        ([failed("n2"), LaunchOutcome(0)], "success", "n2", {}),
        ([failed("n2"), failed("n3")], "exhausted", "n2 n3", {"spares": 1}),
        ([failed("n2")], "max_failover_retries", "", {"max_retries": 0}),
        ([failed(h, made_progress=False) for h in ("n2", "n3")], "stuck_pre_training", "n2", {}),
        ([failed(), failed()], "no_node_to_blame", "", {}),
        ([failed(), failed(cause="hung"), LaunchOutcome(0)], "success", "", {}),
        ([failed(host, what="quota") for host in HOSTS[:3]], "no_node_to_blame", "", {}),
        ([failed(host, what=host) for host in HOSTS[:3]], "exhausted", "n1 n2 n3", {}),
        (
            [failed("n1", what="ECC"), failed("n2", what="ECC"), LaunchOutcome(0)],
            "success",
            "n1 n2",
            {},
        ),
        ([failed("n2", signal=signal.SIGTERM)], "walltime", "", {}),
        ([failed("n2", signal=signal.SIGINT)], "interrupted", "", {}),
        ([failed(cause="output")], "output_failed", "", {}),
    ],
)
def test_why_it_stops(outcomes, why, bad, limits):
    failover = FailoverPolicy(HOSTS, 2, **{"spares": None, "max_retries": None, **limits})
    reasons = [failover.after_attempt(outcome).stop_reason for outcome in outcomes]
    assert reasons == [None] * (len(outcomes) - 1) + [why] and failover.bad_nodes == bad.split()


@pytest.mark.parametrize("seed", range(50))
def test_it_finds_good_nodes_if_there_are_enough_and_blames_only_bad_ones(seed):
    rng = random.Random(seed)
    hosts = [f"n{number}" for number in range(rng.randint(4, 30))]
    working, broken = rng.randint(1, len(hosts)), set(rng.sample(hosts, rng.randint(0, 4)))
    failover, why = FailoverPolicy(hosts, working, None, None), None
    while not why:
        assert len(set(failover.active_hosts)) == working
        guilty = [host for host in failover.active_hosts if host in broken]
        seen = rng.sample(guilty, rng.randint(1, len(guilty))) if guilty else []
        if not seen:
            why = failover.after_attempt(LaunchOutcome(0)).stop_reason
        elif rng.random() < 0.5:
            why = failover.replace_nodes(seen).stop_reason
        else:
            outcome = failed(*seen, cause="lost", made_progress=False)
            why = failover.after_attempt(outcome).stop_reason
    assert why == ("success" if len(hosts) - len(broken) >= working else "exhausted")
    assert broken >= set(failover.bad_nodes)


def test_more_spares_than_the_job_has_are_refused():
    with pytest.raises(EzpzError, match="lower --spare-nodes"):
        FailoverPolicy(HOSTS, 2, 3, None)


def test_its_files_move_when_the_working_directory_cannot_take_them():
    Path("logs").touch()
    warnings = []
    FailoverLogDir(Path("kept"), warnings.append, os.environ).write_bad_nodes(["n2"])
    assert next(Path("kept").glob("*/bad_nodes.txt")).read_text() == "n2\n"
    assert "its files go to kept/failover-" in warnings[0]
    with pytest.raises(EzpzError, match="give --log-dir a folder"):
        FailoverLogDir(Path("logs"), warnings.append, os.environ)


@pytest.mark.parametrize(
    ("delay", "waits"),
    [(0, [0, 5, 10, 20, 40, 60, 60, 0, 0]), (8, [8, 16, 32, 60, 60, 60, 60, 8, 8])],
)
def test_only_failures_in_a_row_without_progress_lengthen_the_wait(delay, waits):
    backoff, progress = RetryBackoff(delay), [False] * 7 + [True, False]
    assert [backoff.seconds_after(LaunchOutcome(1, made_progress=one)) for one in progress] == waits
