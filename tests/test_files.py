import os
import sys
import time
from pathlib import Path

from support import run

from ezpz.common.files import atomic_write

KILLED_WRITER = """
import os, pathlib, ezpz.common.files
with ezpz.common.files.atomic_write(pathlib.Path("export.tar")) as partial:
    partial.write_text("half")
    os.kill(os.getpid(), 9)"""


def write(name):
    with atomic_write(Path(name)) as partial:
        partial.write_text("whole")


def test_the_next_write_removes_what_a_killed_one_left_but_not_a_running_ones():
    run(sys.executable, "-c", KILLED_WRITER, status=-9)
    (left,) = Path().glob(".partial-*")
    with atomic_write(Path("first")) as running:
        running.write_text("half")
        write("second")
        assert running.exists() and not left.exists()


def test_another_machines_leftover_is_removed_only_when_it_is_old(monkeypatch):
    theirs = [Path(".partial-0123456789ab-0-1"), Path(".partial-0123456789ab")]
    for file in (*theirs, users := Path(".partial-results")):
        file.touch()
    write("first")
    assert all(map(os.path.exists, theirs))
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    write("second")
    assert not any(map(os.path.exists, theirs)) and users.exists()
