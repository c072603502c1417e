"""What the supervisor makes of the nodes' reports of a notice."""

from signal import SIGTERM, SIGUSR1

import pytest

from ezpz.control.events import (
    CliSignalled,
    ClockTick,
    LauncherExited,
    NodeDisconnected,
    NodeMessage,
    SendToNodes,
    WalltimeWarningDue,
)
from ezpz.control.messages import (
    CollectStacks,
    EndJob,
    NodeIdle,
    RanksExited,
    SendHeldWarningSignal,
    SignalRanks,
    WarningSignalStatus,
)
from ezpz.launch.diagnosis import FailoverPolicy, RunningJob
from ezpz.launch.request import RunOptions
from ezpz.launch.supervisor import PrintLogLine, RankSupervisor


class Job:
    """Two nodes with a rank each."""

    def __init__(self, **options):
        options = RunOptions(observer=False, **options)
        self.supervisor = RankSupervisor(RunningJob(["a", "b"], 1, 1), options, 0)
        self.now, self.orders, self.lines = 0, [], []

    def happen(self, *events):
        for event in events:
            for action in self.supervisor.handle(event, self.now):
                self.orders += action.messages if isinstance(action, SendToNodes) else ()
                self.lines += [action.text] if isinstance(action, PrintLogLine) else ()

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.happen(ClockTick(self.now))

    def warn(self):
        self.happen(
            WalltimeWarningDue(),
            *(NodeMessage(node, WarningSignalStatus(0, [SIGTERM])) for node in (0, 1)),
        )
        self.orders.clear()

    def end(self, status=0):
        self.happen(*(NodeMessage(node, RanksExited([0], status)) for node in (0, 1)))
        self.happen(NodeDisconnected(0), NodeDisconnected(1), LauncherExited(0))
        return self.supervisor.outcome


@pytest.mark.parametrize("status", [0, 1, 143])
def test_a_rank_may_save_in_silence_until_the_wall_time_after_another_has_ended(status):
    job = Job(warn_before=1200, timeout=60)
    job.warn()
    job.happen(NodeMessage(1, RanksExited([0], status)))
    job.wait(1190)
    assert not job.orders
    outcome = job.end(status)
    assert (outcome.status, outcome.signal, outcome.notice) == (status, 0, SIGTERM)
    failover = FailoverPolicy(["a", "b", "c"], 2, None, None)
    assert failover.after_attempt(outcome).stop_reason == "walltime" and not failover.bad_nodes


@pytest.mark.parametrize(("status", "order"), [(0, CollectStacks), (1, SignalRanks)])
def test_the_time_to_save_has_an_end(status, order):
    job = Job(warn_before=600, timeout=60)
    job.warn()
    job.happen(NodeMessage(1, RanksExited([0], status)))
    job.wait(602)
    assert isinstance(job.orders[0], order)


def test_a_lost_node_ends_the_others_even_after_the_warning():
    job = Job(warn_before=600)
    job.warn()
    job.happen(NodeDisconnected(1))
    job.wait(1)
    assert job.orders == [SignalRanks(SIGTERM, follows_failure=True)]


def test_a_program_that_outlives_its_wrapper_may_go_on_saving():
    job = Job(warn_before=600)
    job.warn()
    job.happen(
        NodeMessage(0, RanksExited([0], 138)),
        NodeMessage(1, RanksExited([0], 138)),
        NodeDisconnected(1),
    )
    job.wait(590)
    assert not job.supervisor.outcome and not any(
        isinstance(one, SignalRanks) for one in job.orders
    )


@pytest.mark.parametrize("number", [0, SIGUSR1])
def test_a_notice_that_nobody_could_take_cuts_nothing_short(number):
    job = Job()
    job.happen(CliSignalled(number) if number else WalltimeWarningDue())
    job.happen(*(NodeMessage(node, WarningSignalStatus(number, [], unready=1)) for node in (0, 1)))
    job.wait(1)
    assert "no handler for SIGUSR1, SIGTERM or SIGUSR2" in job.lines[-1]
    assert not job.end().is_cut_short
    assert job.supervisor.undelivered_signals == ([number] if number else [])


@pytest.mark.parametrize("does_the_other_follow", [True, False])
def test_late_handlers_are_released_together(does_the_other_follow):
    job = Job()
    job.happen(
        WalltimeWarningDue(),
        *(NodeMessage(node, WarningSignalStatus(0, [], unready=1)) for node in (0, 1)),
    )
    job.happen(NodeMessage(0, WarningSignalStatus(0, [], held=1)))
    job.wait(5)
    assert SendHeldWarningSignal(0) not in job.orders
    if does_the_other_follow:
        job.happen(NodeMessage(1, WarningSignalStatus(0, [], held=1)))
    job.wait(1 if does_the_other_follow else 6)
    assert job.orders[-1] == SendHeldWarningSignal(0)


def test_a_handler_on_one_rank_alone_gets_the_warning_as_soon_as_all_nodes_have_looked():
    job = Job()
    job.happen(WalltimeWarningDue(), NodeMessage(0, WarningSignalStatus(0, [], held=1)))
    job.wait(1)
    assert SendHeldWarningSignal(0) not in job.orders
    job.happen(NodeMessage(1, WarningSignalStatus(0, [], unready=1)))
    job.wait(1)
    assert job.orders[-1] == SendHeldWarningSignal(0)
    job.happen(NodeMessage(0, WarningSignalStatus(0, [SIGTERM])))
    job.wait(1)
    assert job.lines[-1].startswith("1 of 2 ranks got SIGTERM")


@pytest.mark.parametrize("status", [0, 3])
def test_idle_agents_are_ended_after_a_success_and_kept_after_a_failure(status):
    job = Job(retries=1)
    for node in (0, 1):
        assert not job.supervisor.outcome and EndJob() not in job.orders
        job.happen(NodeMessage(node, RanksExited([0], status)), NodeMessage(node, NodeIdle()))
    assert (bool(job.supervisor.outcome), EndJob() in job.orders) == (status > 0, status == 0)


@pytest.mark.parametrize(("error", "waits"), [("", False), ("MemoryError", True)])
def test_other_nodes_get_time_to_fail_alike_only_if_they_could(error, waits):
    job = Job(auto_retry=True)
    job.happen(NodeMessage(0, RanksExited([0], 1, error, error)))
    job.wait(1)
    assert bool(job.orders) != waits
