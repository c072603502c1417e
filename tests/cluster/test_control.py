import socket
import sys
import time
from pathlib import Path

import pytest
from support import wait_for

from ezpz.control import ADDRESS_VARIABLE
from ezpz.control.hub import Hub, Joined, LauncherExited, Left, Said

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
