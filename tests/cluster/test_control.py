import os
import socket
import sys
import time
from pathlib import Path

import pytest
from support import wait_for

from ezpz.cluster.scratch import make_private, work_folder
from ezpz.control import ADDRESS_VARIABLE
from ezpz.control.hub import Hub, Joined, LauncherExited, Left, Said
from ezpz.errors import EzpzError

NODE = "from ezpz.control.link import Link; link = Link(0); link.send(**link.receive())"


def events(code):
    with Hub(["localhost"], [sys.executable, "-c", code]) as hub:
        while not isinstance(event := hub.next_event(time.monotonic() + 30), LauncherExited):
            assert event
            if isinstance(event, Joined):
                hub.send(event.node, text="hello")
            yield event


def test_a_node_joins_speaks_and_leaves():
    assert list(events(NODE)) == [Joined(0), Said(0, {"text": "hello"}), Left(0)]


def test_a_node_without_the_secret_is_turned_away(capfd):
    spoil = f"import os; os.environ['{ADDRESS_VARIABLE}'] = 'x' + os.environ['{ADDRESS_VARIABLE}']"
    assert list(events(f"{spoil}\n{NODE}")) == []
    assert "not this run's ezpz" in capfd.readouterr().err


@pytest.mark.parametrize("noise", [b"GET / HTTP/1.1\r\n\r\n", b"[]\n", b"{}\n", b"x" * 5000])
def test_a_stray_connection_is_dropped(noise):
    command = ["sh", "-c", f'echo "${ADDRESS_VARIABLE}" >address; sleep 1']
    with Hub(["localhost"], command) as hub:
        port = wait_for(lambda: Path("address").exists() and Path("address").read_text()).split()[1]
        with socket.create_connection(("127.0.0.1", int(port)), 10) as stray:
            stray.sendall(noise)
            assert hub.next_event() == LauncherExited(0)
            assert stray.makefile("rb").read().count(b"\n") == 1  # The challenge, then the end.


def test_work_folders_of_the_dead_are_swept_and_those_in_use_are_not(tmp_path):
    with work_folder("runs", parent=tmp_path) as in_use:
        (left := in_use.with_name("left-by-kill")).mkdir()
        with work_folder("runs", parent=tmp_path):
            assert in_use.exists() and not left.exists()
    assert not in_use.exists()


def test_a_work_folder_goes_though_a_task_writes_to_it_at_the_last_moment(tmp_path, monkeypatch):
    late_files, rmdir = ["events", "1.out"], os.rmdir

    def write_then_rmdir(path, **options):
        if late_files:
            Path(path, late_files.pop()).touch()
        rmdir(path, **options)

    with work_folder("runs", parent=tmp_path) as folder:
        monkeypatch.setattr(os, "rmdir", write_then_rmdir)
    assert not folder.exists() and not late_files


def test_a_link_in_place_of_the_private_folder_is_refused(tmp_path):
    (tmp_path / "mine").symlink_to(tmp_path)
    with pytest.raises(EzpzError, match="link or another user's"):
        make_private(tmp_path / "mine")
