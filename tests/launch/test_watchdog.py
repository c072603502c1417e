"""No healthy run is ended, and each hang is put down to its rank, whatever the seed."""

import pytest
from simulated_ranks import SimulatedRanks
from support import heavy

from ezpz.control.messages import NodeProgress
from ezpz.launch.diagnosis import RunningJob
from ezpz.launch.hangs import find_holdup
from ezpz.launch.request import RunOptions
from ezpz.launch.watchdog import Watchdog

SEEDS = [*range(16), *map(heavy, range(16, 200))]
WORK = ("save", "save slowly", "load", "download", "compile", "evaluate")
HANGS = (
    *("sleep", "poll", "stop", "lock with the GIL", "spin with the GIL", "spin"),
    *("freeze the node", "barrier"),
)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_healthy_run_is_left_alone(seed, monkeypatch):
    job = SimulatedRanks(seed, monkeypatch, ends_hangs=True, auto_retry=True)
    rng = job.rng
    job.pause(job.ranks, rng.choice(WORK), rng.randint(30, 250))
    for _ in range(2):
        job.train(rng.randint(3, 20))
        job.pause(rng.choice([[0], [rng.choice(job.ranks)], job.ranks]), rng.choice(WORK), 200)
    assert job.said == []
    # These may be told of, since nothing shows what they are for.
    for doing, longest in rng.sample([("compute", 700), ("one long call", 500), ("sleep", 50)], 2):
        job.train(rng.randint(3, 20))
        job.pause(rng.choice([[0], job.ranks]), doing, rng.randint(25, longest))
    job.train(3)
    assert job.ended_at is None and not job.failure


@pytest.mark.parametrize("seed", SEEDS)
def test_a_hang_is_told_soon_put_down_to_its_rank_and_ended(seed, monkeypatch):
    job, hang = SimulatedRanks(seed, monkeypatch, ends_hangs=True), HANGS[seed % len(HANGS)]
    if hang == "freeze the node" and job.nodes == 1:
        hang = "stop"
    job.train(job.rng.randint(3, 30))
    job.pause([0], job.rng.choice(WORK), job.rng.randint(0, 100))
    job.train(job.rng.randint(1, 30))
    began, guilty = job.now, job.rng.choice(job.ranks)
    job.pause([guilty], hang, 1900)
    who = f"rank {guilty} on {job.host_of(guilty)}"
    if hang == "freeze the node" and job.per_node > 1:
        first = guilty - guilty % 2
        who = f"2 ranks ({first}-{first + 1}) on {job.host_of(guilty)}"
    (told_at, text, stacks), _ = job.said
    assert told_at - began <= max(30, 10 * job.step_seconds) and who in text and who in stacks
    assert job.failure.failure.endswith(f"the odd one out is {who}")
    assert job.failure.blamed == ([] if hang == "barrier" else [job.host_of(guilty)])
    limit = max(60, 24 * job.step_seconds) * (10 if hang == "spin" else 1)
    assert limit - 25 < job.ended_at - began < limit + 10


def steady(monkeypatch, **options):
    job = SimulatedRanks(1, monkeypatch, **options)
    job.step_seconds = 1
    job.train(5)
    return job


def test_without_retries_a_hang_is_told_once_and_not_ended(monkeypatch):
    job = steady(monkeypatch)
    job.pause([1], "sleep", 2000)
    assert len(job.said) == 1 and job.ended_at is None


def test_a_pause_that_ended_by_itself_is_not_told_again_and_moves_the_deadline(monkeypatch):
    job = steady(monkeypatch, ends_hangs=True)
    for seconds in (40, 45, 70):
        job.pause([1], "sleep", seconds)
        job.train(5)
    assert [text[:15] for _, text, _ in job.said] == ["There was no pr", "The job goes on"]
    assert 150 < sum(job.supervisor.watchdog.stalls_by_step(job.now).values()) < 175
    job.pause([1], "sleep", 1000)
    assert len(job.said) == 4 and job.ended_at


@pytest.mark.parametrize(("steps", "seconds"), [(0, 180), (3, 60)])
def test_a_retry_waits_longer_until_it_is_past_the_last_hang(monkeypatch, steps, seconds):
    job = steady(monkeypatch, ends_hangs=True, hangs_in_a_row=1, steps_to_last_hang=5)
    job.train(steps)
    began = job.now
    job.pause([1], "sleep", 1000)
    assert job.ended_at - began == pytest.approx(seconds, abs=8)


@pytest.mark.parametrize(("doing", "is_ended"), [("sleep", True), ("save slowly", False)])
def test_the_users_timeout_replaces_the_learned_one(monkeypatch, doing, is_ended):
    job = steady(monkeypatch, timeout=6)
    job.pause([1], doing, 15)
    assert bool(job.ended_at) == is_ended
    assert not is_ended or "no progress for 6 s (--timeout)" in job.failure.failure


def test_a_long_computation_does_not_move_the_deadline(monkeypatch):
    job = steady(monkeypatch, ends_hangs=True)
    job.pause([0], "compute", 500)
    job.train(5)
    began = job.now
    job.pause([1], "sleep", 1000)
    assert job.ended_at - began < 70


def test_a_waiting_ranks_background_work_delays_the_end_but_not_the_report(monkeypatch):
    job = steady(monkeypatch, ends_hangs=True)
    job._waiting, began = "wait and write", job.now
    job.pause([1], "sleep", 1000)
    assert job.said[0][0] - began < 30 and job.ended_at - began == pytest.approx(600, abs=8)


def test_an_idle_program_that_never_trained_is_not_ended_by_retries(monkeypatch):
    job = SimulatedRanks(1, monkeypatch, ends_hangs=True, retries=1)
    job.pause(job.ranks, "sleep", 2500)
    assert job.ended_at is None


def test_of_ranks_that_wait_in_different_groups_none_is_blamed():
    waiting = ([0, 1, 2], "is idle", "a collective", 30, 30, 30)
    # Rank 2 waits for rank 3 in their own group, and so is behind in the others'.
    entered = {"all": {8: [0, 1], 7: [2, 3]}, "pair": {5: [2], 4: [3]}}
    groups = [waiting, ([3], "is idle", "", 30, 30, 30)]
    assert find_holdup([NodeProgress(30, True, groups=groups, entered=entered)]).culprits == [3]
    groups = [([0, 1, 2, 3], *waiting[1:])]
    assert find_holdup([NodeProgress(30, True, groups=groups, entered=entered)]).culprits == [3]


@pytest.mark.parametrize(
    ("worlds", "is_independent", "is_stopped"),
    [([[2], [2]], False, True), ([[1], []], False, False), ([[1], [1]], True, False)],
)
def test_two_worlds_are_one_too_many(worlds, is_independent, is_stopped):
    job = RunningJob(["n1", "n2"], 2, 2, is_independent=is_independent)
    watchdog = Watchdog(job, RunOptions(), 0)
    for node, own in enumerate(worlds):
        watchdog.add_report(node, NodeProgress(0, True, worlds=own), 1)
    assert bool(watchdog.separate_worlds()) == is_stopped
