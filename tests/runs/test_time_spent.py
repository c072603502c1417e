"""A run's seconds each land in one category."""

from xml.etree import ElementTree

from ezpz.runs.time_spent import AttemptTimes, QueueTimes, add_up_time, describe_time, draw_time


def spent(attempts, **queue):
    return {name: one for name, one in add_up_time(attempts, QueueTimes(**queue)).items() if one}


CRASHED = AttemptTimes(110, 200, True, 4, 6, 50, 5, 20, 50, resumed_from=0, unsaved_steps=3)


def test_a_chain_with_a_restart():
    retried = AttemptTimes(205, 300, False, 1, 4, 80, 6, 0, 80, resumed_from=40)
    next_job = AttemptTimes(402, 450, False, 4, 6, 36, 0, 0, 36, resumed_from=120)
    found = spent([CRASHED, retried, next_job], queued=[0], job_starts=[100, 400])
    assert found == {
        "queue": 200,
        "staging": 8,
        "startup": 24,
        "training": 156,
        "saving": 11,
        "stalls": 20,
        "restarts": 15,
        "redone_steps": 10,
        "other": 6,
    }
    assert sum(found.values()) == 450


def test_with_an_optimizer_that_keeps_no_count_the_steps_since_the_last_save_are_redone():
    stillborn = AttemptTimes(200, 202, True, 1, 1)
    retried = AttemptTimes(202, 302, False, 0, 0, 100, steps=50)
    assert spent([CRASHED._replace(resumed_from=None), stillborn, retried])["redone_steps"] == 6


def test_a_second_program_in_one_job_script_redoes_nothing():
    first = AttemptTimes(10, 20, False, training=10, steps=10, resumed_from=0, unsaved_steps=10)
    second = first._replace(began=25, ended=35)
    found = spent([first, second], queued=[0], job_starts=[8, 8])
    assert found == {"queue": 8, "startup": 2, "training": 20, "other": 5}


def test_the_time_until_a_resume_does_not_count_and_that_in_the_queue_does():
    assert spent([CRASHED], queued=[0, 9000], job_starts=[100], until=9050)["queue"] == 150
    assert spent([], queued=[5], until=12) == {"queue": 7}


def test_the_text_and_the_picture():
    times = add_up_time([AttemptTimes(0, 7200, training=5400, saving=1800)], QueueTimes())
    assert describe_time(times)[0] == "2.0 h, of which 75% trained"
    bars = [float(one.get("width")) for one in ElementTree.fromstring(draw_time(times))[2::3]]
    assert bars == [0, 0, 0, 300, 100, 0, 0, 0, 0]
