"""The job's standard input on a node."""

import os
import socket
from pathlib import Path
from types import SimpleNamespace

from ezpz.control.messages import StdinData
from ezpz.node.stdio import InputRelay


def test_a_debugger_takes_one_line_and_leaves_the_rest_to_rank_0():
    # The CLI passes a debugger's request to the first node, and the line back.
    cli = SimpleNamespace(send=lambda message: relay.handle(message))
    relay = InputRelay(Path(), cli, is_first_node=True)
    relay.handle(StdinData(b"next\nrest"))
    with socket.socket(socket.AF_UNIX) as debugger:
        debugger.settimeout(30)
        debugger.connect(relay.variables["EZPZ_DEBUGGER"])
        assert debugger.recv(100) == b"next\n"
    relay.handle(StdinData(b""))
    assert os.read(relay.pipe, 100) == b"rest"
