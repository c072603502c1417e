"""The connection between the CLI (`hub`) and the process that it starts on each node (`link`).

Messages are lines of JSON over TCP. Each side first proves that it holds the run's secret, which
reaches the nodes in the launcher's environment and is never sent or put on a command line.
"""

import hmac
import json
import signal
import sys
from pathlib import Path
from typing import Any

Message = dict[str, Any]

ADDRESS_VARIABLE = "EZPZ_CONTROL"
MAX_MESSAGE_BYTES = 8 << 20

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
NOTICES = (signal.SIGUSR1, signal.SIGUSR2)
JOB_SIGNALS = (*ENDING_SIGNALS, *NOTICES)
# A node holds the CLI's copy of a signal this long, in case the scheduler sends it one too.
ECHO_WAIT_SECONDS = 1


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def proof(secret: str, role: str, challenge: object) -> str:
    return hmac.new(secret.encode(), f"{role} {challenge!a}".encode(), "sha256").hexdigest()


def is_proof(offered: object, secret: str, role: str, challenge: object) -> bool:
    return hmac.compare_digest(ascii(offered), ascii(proof(secret, role, challenge)))


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def node_program(module: str) -> list[str]:
    """Return the command that runs `module.main()` with only the standard library loaded."""
    return [sys.executable, "-I", "-S", str(Path(__file__).parents[1] / "node/entry.py"), module]
