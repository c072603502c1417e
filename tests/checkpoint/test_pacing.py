import itertools

import pytest

from ezpz.checkpoint.pacing import SavePacer, Vote

VOTE_COST = 0.0015


def simulate(seconds, step_time, memory_cost=None, disk_cost=0.0, send_time=0.0, save_every=None):
    """Return the steps and times of the votes and of each kind of save, and the share of saving."""
    pacer = SavePacer(0, 0, memory_cost is not None, save_every)
    now, next_vote, sent_at, votes, memory, disk = 0.0, 1, 0.0, [], [], []
    for step in itertools.count(1):
        now += step_time
        if now > seconds:
            return votes, memory, disk, 1 - step * step_time / now
        if step >= next_vote:
            vote = Vote(is_sending=now < sent_at, memory_cost=memory_cost or 0, disk_cost=disk_cost)
            decision = pacer.decide(step, now, vote._replace(last_vote_cost=VOTE_COST))
            now += VOTE_COST
            next_vote = decision.next_vote
            votes.append(step)
            if decision.saves_to_memory:
                assert not vote.is_sending
                memory.append(step)
                now += memory_cost
                sent_at = now + send_time
            if decision.saves_to_disk:
                disk.append((step, now))
                now += disk_cost


@pytest.mark.parametrize("step_time", [0.01, 0.5, 20])
@pytest.mark.parametrize("memory_cost", [None, 0.005, 0.3, 5])
@pytest.mark.parametrize("disk_cost", [0.1, 10])
def test_saving_takes_under_3_percent_of_the_time(step_time, memory_cost, disk_cost):
    seconds = 40_000 if step_time > 0.1 else 4000
    _, memory, disk, share = simulate(seconds, step_time, memory_cost, disk_cost, send_time=1)
    assert share < 0.03
    assert len(disk) > 1
    assert (len(memory) > 1) == (memory_cost is not None)


def test_a_cheap_state_goes_to_memory_at_every_step_and_to_disk_seldom():
    _, memory, disk, _ = simulate(1300, 0.5, 0.008)
    assert memory == list(range(1, len(memory) + 1))
    assert [round(time / 60) for _, time in disk] == [1, 11, 21]
    assert [round(time / 60) for _, time in simulate(200, 0.5)[2]] == [1, 2, 3]


def test_short_steps_have_few_votes_but_save_every_is_exact():
    votes, _, disk, _ = simulate(1, 0.001, save_every=300)
    assert len(votes) < 50
    assert [step for step, _ in disk] == [300, 600, 900]


def test_nothing_is_saved_while_gradients_accumulate_and_a_long_wait_is_said_once():
    pacer, waiting = SavePacer(0, 0, True, 1), Vote(stop_signal=15, is_accumulating=True)
    decisions = [pacer.decide(step, 100.0 * step, waiting) for step in range(1, 20)]
    assert not any(d.stop_signal or d.saves_to_disk or d.saves_to_memory for d in decisions)
    assert sum(decision.is_overdue for decision in decisions) == 1
    assert pacer.decide(20, 2000, Vote(stop_signal=15)).stop_signal
