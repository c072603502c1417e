"""What the supervisor makes of the nodes' reports of a notice."""

from signal import SIGTERM, SIGUSR1

import pytest

from ezpz.control.events import LauncherExited, Left, Said, Send, Signalled, Tick, WarningIsDue
from ezpz.control.messages import Exited, Notified, Release, ShowStacks, Signal
from ezpz.launch.options import RunOptions
from ezpz.launch.recovery.failover import Failover
from ezpz.launch.running.supervisor import Say, Supervisor
from ezpz.launch.running.verdict import Roster


class Job:
    """Two nodes with a rank each."""

    def __init__(self, **options):
        self.supervisor = Supervisor(Roster(["a", "b"], 1, 1), RunOptions(**options), 0)
        self.now, self.orders, self.lines = 0, [], []

    def happen(self, *events):
        for event in events:
            for action in self.supervisor.handle(event, self.now):
                self.orders += action.messages if isinstance(action, Send) else ()
                self.lines += [action.text] if isinstance(action, Say) else ()

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.happen(Tick(self.now))

    def warn(self):
        self.happen(WarningIsDue(), *(Said(node, Notified(0, [SIGTERM])) for node in (0, 1)))
        self.orders.clear()

    def end(self, status=0):
        self.happen(*(Said(node, Exited([0], status)) for node in (0, 1)))
        self.happen(Left(0), Left(1), LauncherExited(0))
        return self.supervisor.outcome


@pytest.mark.parametrize("status", [0, 1, 143])
def test_a_rank_may_save_in_silence_until_the_wall_time_after_another_has_ended(status):
    job = Job(warn_before=1200, timeout=60)
    job.warn()
    job.happen(Said(1, Exited([0], status)))
    job.wait(1190)
    assert not job.orders
    outcome = job.end(status)
    assert (outcome.status, outcome.signal, outcome.notice) == (status, 0, SIGTERM)
    failover = Failover(["a", "b", "c"], 2, None, None)
    assert failover.after_attempt(outcome).why_stop == "walltime" and not failover.bad_nodes


@pytest.mark.parametrize(("status", "order"), [(0, ShowStacks), (1, Signal)])
def test_the_time_to_save_has_an_end(status, order):
    job = Job(warn_before=600, timeout=60)
    job.warn()
    job.happen(Said(1, Exited([0], status)))
    job.wait(602)
    assert isinstance(job.orders[0], order)


def test_a_lost_node_ends_the_others_even_after_the_warning():
    job = Job(warn_before=600)
    job.warn()
    job.happen(Left(1))
    job.wait(1)
    assert job.orders == [Signal(SIGTERM)]


def test_a_program_that_outlives_its_wrapper_may_go_on_saving():
    job = Job(warn_before=600)
    job.warn()
    job.happen(Said(0, Exited([0], 138)), Said(1, Exited([0], 138)), Left(1))
    job.wait(590)
    assert not job.supervisor.outcome and not any(isinstance(one, Signal) for one in job.orders)


@pytest.mark.parametrize("number", [0, SIGUSR1])
def test_a_notice_that_nobody_could_take_cuts_nothing_short(number):
    job = Job()
    job.happen(Signalled(number) if number else WarningIsDue())
    job.happen(*(Said(node, Notified(number, [], unready=1)) for node in (0, 1)))
    job.wait(1)
    assert "no handler for SIGUSR1, SIGTERM or SIGUSR2" in job.lines[-1]
    assert not job.end().is_cut_short
    assert job.supervisor.undelivered == ([number] if number else [])


@pytest.mark.parametrize("does_the_other_follow", [True, False])
def test_late_handlers_are_released_together(does_the_other_follow):
    job = Job()
    job.happen(WarningIsDue(), *(Said(node, Notified(0, [], unready=1)) for node in (0, 1)))
    job.happen(Said(0, Notified(0, [], held=1)))
    job.wait(5)
    assert Release(0) not in job.orders
    if does_the_other_follow:
        job.happen(Said(1, Notified(0, [], held=1)))
    job.wait(1 if does_the_other_follow else 6)
    assert job.orders[-1] == Release(0)


def test_a_handler_on_one_rank_alone_gets_the_warning_as_soon_as_all_nodes_have_looked():
    job = Job()
    job.happen(WarningIsDue(), Said(0, Notified(0, [], held=1)))
    job.wait(1)
    assert Release(0) not in job.orders
    job.happen(Said(1, Notified(0, [], unready=1)))
    job.wait(1)
    assert job.orders[-1] == Release(0)
    job.happen(Said(0, Notified(0, [SIGTERM])))
    job.wait(1)
    assert job.lines[-1].startswith("1 of 2 ranks got SIGTERM")
