"""The idle shell through which a node learns what PBS does to its job."""

import os
from signal import SIGCONT, SIGKILL, SIGSTOP

from ezpz.cluster.schedulers import PBS
from ezpz.node.pbs_sentinel import watch_job_suspend_and_end


def test_what_happens_to_the_sentinel_is_reported(monkeypatch):
    pids = []
    monkeypatch.setattr(PBS, "attach_pid_to_job", lambda _, pid: pids.append(pid) or True)
    fate = watch_job_suspend_and_end("pbs", {}, on_attached=lambda: os.kill(pids[0], SIGSTOP))
    assert next(fate) == SIGSTOP
    for number in (SIGCONT, SIGKILL):
        os.kill(pids[0], number)
        assert next(fate) == number
    assert not list(fate)


def test_nothing_is_reported_if_pbs_refuses(monkeypatch):
    monkeypatch.setattr(PBS, "attach_pid_to_job", lambda *_: False)
    attached = []
    assert (
        not list(watch_job_suspend_and_end("pbs", {}, lambda: attached.append(True)))
        and not attached
    )
