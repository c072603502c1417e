"""The control server, with real sockets, signals and launchers."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from support import is_running, wait_for, written

from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.control.channel import ControlAddress
from ezpz.control.events import (
    CliSignalled,
    ClockTick,
    LauncherExited,
    NodeConnected,
    NodeDisconnected,
    NodeMessage,
    SendToNodes,
)
from ezpz.control.messages import CallResult, StdinData
from ezpz.control.server import ControlServer

ECHO = f"""
import os
from ezpz.control.channel import ControlAddress, ControlClient
address = ControlAddress.parse(PREFIX + os.environ["{ADDRESS_VARIABLE}"])
client = ControlClient(address, 0, os.environ)
incoming = client.incoming()
client.send(next(incoming))
client.finish_sending()
next(incoming, None)"""
WAITS = ["sh", "-c", f'echo "${ADDRESS_VARIABLE}" >address; exec sleep 600']


def one_node(argv):
    server = ControlServer(["localhost"], "localhost", argv)
    server.patience = 0.05
    return server


def echoed(message, prefix=""):
    events = []
    with one_node([sys.executable, "-c", f"PREFIX = {prefix!r}{ECHO}"]) as server:
        while not isinstance(event := next(server.events), LauncherExited):
            if isinstance(event, NodeConnected):
                server.send(SendToNodes([event.node], [message]))
            if not isinstance(event, ClockTick):
                events.append(event)
    return events


def call_in():
    return socket.create_connection(
        ("127.0.0.1", ControlAddress.parse(*written("address")).port), 10
    )


def poll(server, times=1):
    events = []
    for _ in range(times):
        while not isinstance(event := next(server.events), ClockTick):
            events.append(event)
    return events


@pytest.mark.parametrize("message", [CallResult("hello"), StdinData(os.urandom(8 << 20))], ids=type)
def test_a_node_joins_speaks_and_leaves(message):
    events = echoed(message)
    assert list(map(type, events)) == [NodeConnected, NodeMessage, NodeDisconnected]
    assert type(events[1].message) is type(message) and events[1].message == message


def test_a_node_without_the_secret_is_turned_away(capfd):
    assert echoed(CallResult("hello"), prefix="x") == []
    assert "not part of this run" in capfd.readouterr().err


@pytest.mark.parametrize("noise", [b"GET / HTTP/1.1\r\n\r\n" * 3, b"x" * 5000, b""])
def test_a_stranger_is_dropped_and_makes_no_event(noise, monkeypatch):
    monkeypatch.setattr("ezpz.control.server._HANDSHAKE_SECONDS", 60 if noise else 0.1)
    with one_node(WAITS) as server, call_in() as stranger:
        stranger.sendall(noise)
        assert poll(server, 5) == []
        assert len(stranger.makefile("rb").read()) <= 48  # At most the handshake's reply.


def test_no_signal_is_lost_while_another_thread_posts():
    with one_node(WAITS) as server:
        for _ in range(1000):
            server.post(SendToNodes([], []))
            signal.raise_signal(signal.SIGUSR1)
        events = poll(server)
    assert [event.number for event in events if isinstance(event, CliSignalled)] == [10] * 1000


def test_a_signal_that_comes_too_late_for_an_event_is_kept():
    with one_node(WAITS) as server:
        signal.raise_signal(signal.SIGTERM)
    assert server.late_signal == signal.SIGTERM


def test_time_in_which_the_cli_does_not_run_does_not_count():
    with one_node(WAITS) as server:
        poll(server)
        before = server.now
        time.sleep(1)
        poll(server)
        assert 0 < server.now - before < 0.5


def test_what_a_launcher_leaves_in_other_process_groups_is_killed():
    leave = "import subprocess as s; print(s.Popen(['sleep', '600'], process_group=0).pid); exit(1)"
    with one_node(["sh", "-c", f'exec {sys.executable} -c "{leave}" >pid']) as server:
        while not isinstance(next(server.events), LauncherExited):
            pass
        pid = int(Path("pid").read_text())
        assert is_running(pid)
    wait_for(lambda: not is_running(pid), 10)
