"""Whatever the order and delay of events, and however slow the CLI, the verdict is the same."""

import errno
import signal

import pytest
from simulated_job import SimulatedJob, traceback
from support import heavy

from ezpz.control.events import (
    CliSignalled,
    LauncherExited,
    NodeMessage,
    OutputBackedUp,
    OutputWriteFailed,
)
from ezpz.control.messages import DebuggerLine, RequestDebuggerLine

pytestmark = pytest.mark.parametrize("seed", [*range(10), *map(heavy, range(10, 25))])

EFFECT = traceback("RuntimeError: Connection closed by peer")


def end_all(job, time, status=0, last_words=lambda rank: "", spread=1.0):
    for rank in job.ranks:
        job.at(time + job.rng.uniform(0, spread), job.exit, rank, status, last_words(rank))


def test_a_clean_run_blames_nobody(seed):
    job = SimulatedJob(seed, timeout=4, auto_retry=True)
    job.print_every_second(until=12)
    end_all(job, 12)
    outcome = job.run()
    assert (outcome.status, outcome.blamed, outcome.made_progress) == (0, (), True)
    assert not job.signals_received


def test_an_error_of_every_rank_is_no_nodes_fault(seed):
    job = SimulatedJob(seed, auto_retry=True)
    end_all(job, 1, 1, lambda rank: traceback(f"MemoryError: {rank * 7} MiB free"), spread=1.5)
    outcome = job.run()
    assert (outcome.status, outcome.cause, outcome.blamed) == (1, "rank", ())
    assert not outcome.made_progress


def test_nor_is_it_when_it_reaches_the_nodes_one_by_one(seed):
    job = SimulatedJob(seed, auto_retry=True)
    for rank in job.ranks:
        job.at(1 + rank // job.per_node, job.exit, rank, 1, traceback("KeyError: 'loss'"))
    assert job.run().blamed == ()


def test_a_rank_that_fails_while_all_print_is_named_not_those_that_noticed(seed):
    job = SimulatedJob(seed, timeout=4, auto_retry=seed % 2 == 0)
    job.print_every_second(until=20)
    guilty = job.rng.choice(job.ranks)
    job.at(3.5, job.exit, guilty, 7, "ECC error\n")
    for rank in set(job.rng.sample(job.ranks, 3)) - {guilty}:
        job.at(3 + job.rng.random(), job.exit, rank, 1, EFFECT)
    job.deaf_ranks = {job.rng.choice(job.ranks)}
    outcome = job.run()
    assert (outcome.status, outcome.blamed) == (7, [job.host_of(guilty)])
    assert outcome.failure == f"rank {guilty} on {job.host_of(guilty)} exited with 7: ECC error"


def test_a_lost_node_is_the_only_one_blamed(seed):
    job = SimulatedJob(seed, timeout=4, auto_retry=True)
    job.print_every_second(until=20)
    lost = job.rng.randrange(job.nodes)
    job.at(3.5, job.lose, lost)
    for rank in job.rng.sample(job.ranks, 3):
        if job.host_of(rank) != job.hosts[lost]:
            job.at(3 + job.rng.random(), job.exit, rank, 1, EFFECT)
    outcome = job.run()
    assert (outcome.status, outcome.cause, outcome.blamed) == (1, "lost", [job.hosts[lost]])


def test_the_rank_that_the_others_wait_for_is_blamed_for_a_hang(seed):
    job = SimulatedJob(seed, timeout=4, auto_retry=True)
    job.print_every_second(until=3)
    job.stuck_ranks = job.deaf_ranks = {stuck := job.rng.choice(job.ranks)}
    outcome = job.run()
    assert (outcome.status, outcome.blamed) == (124, [job.host_of(stuck)])
    assert outcome.failure.endswith(f"the odd one out is rank {stuck} on {job.host_of(stuck)}")
    assert job.said[0].count("all_reduce") == job.said[0].count("load_batch") == 1


def test_a_node_that_is_up_but_answers_nothing_is_blamed(seed):
    job = SimulatedJob(seed, timeout=4, auto_retry=True)
    job.frozen_nodes = {frozen := job.rng.randrange(job.nodes)}
    outcome = job.run()
    assert (outcome.status, outcome.blamed) == (124, [job.hosts[frozen]])


def test_a_rank_that_waited_in_vain_is_not_blamed(seed):
    job = SimulatedJob(seed, auto_retry=True)
    job.at(1, job.exit, 0, 1, traceback("RuntimeError: Timed out waiting 600ms for recv"))
    outcome = job.run()
    assert outcome.blamed == () and "it was waiting for another rank" in outcome.failure


@pytest.mark.parametrize(
    ("others_end_with", "last_words"), [(3, "lost it\n"), (1, "")], ids=["another error", "no word"]
)
def test_ranks_that_ezpz_ended_do_not_acquit_the_first(seed, others_end_with, last_words):
    job = SimulatedJob(seed, auto_retry=True)
    job.status_when_signalled = others_end_with
    job.at(1, job.exit, job.ranks[-1], others_end_with, last_words and "bug\n")
    assert job.run().blamed == [job.hosts[-1]]


def test_every_notice_reaches_every_rank(seed):
    job = SimulatedJob(seed)
    for _ in range(20):
        job.at(job.rng.uniform(0, 3), job.happen, CliSignalled(signal.SIGUSR1))
    job.at(3, job.happen, CliSignalled(signal.SIGTERM))
    job.status_when_signalled = 0
    outcome = job.run()
    assert (outcome.status, outcome.signal) == (0, signal.SIGTERM)
    assert {job.signals_received[rank, signal.SIGUSR1] for rank in job.ranks} == {20}


def test_a_closed_terminal_leaves_the_whole_grace_whichever_shows_first(seed):
    job = SimulatedJob(seed, grace=30)
    job.seconds_to_end, job.status_when_signalled = lambda: job.rng.uniform(20, 28), 0
    job.at(1 + job.rng.random(), job.happen, OutputWriteFailed(OSError(errno.EIO, "I/O error")))
    job.at(1 + job.rng.random(), job.happen, CliSignalled(signal.SIGHUP))
    job.at(2 + job.rng.random(), job.happen, LauncherExited(129))
    assert job.run().signal == signal.SIGHUP and not job.killed


def test_ranks_that_outlast_the_grace_are_killed(seed):
    job = SimulatedJob(seed, grace=3)
    job.deaf_ranks = set(job.ranks)
    job.at(1, job.happen, CliSignalled(signal.SIGTERM))
    outcome = job.run()
    assert (outcome.status, outcome.blamed) == (137, ()) and job.killed == set(job.ranks)


def test_a_slow_reader_or_a_debuggers_prompt_is_no_hang(seed):
    job = SimulatedJob(seed, timeout=4)
    for second in range(20):
        job.at(second, job.happen, OutputBackedUp())
    job.at(20, job.happen, NodeMessage(job.nodes - 1, RequestDebuggerLine()))
    job.at(60, job.happen, NodeMessage(0, DebuggerLine(b"continue\n")))
    end_all(job, 60.5)
    assert job.run().status == 0


def test_a_job_ends_though_an_agent_sticks_after_its_ranks_have(seed):
    job = SimulatedJob(seed)
    job.lingering_nodes = {job.rng.randrange(job.nodes)}
    end_all(job, 1)
    assert job.run().status == 0
