"""How both ends of a connection prove that they hold the run's secret.

The caller sends a random challenge. The listener sends one too, with its proof. The caller sends
its proof. A proof covers both challenges, the role and the service, so it serves nowhere else.
"""

import hmac
import os
import socket

CHALLENGE_BYTES = 16
PROOF_BYTES = 32


def _proof(secret: str, service: str, role: str, challenges: bytes) -> bytes:
    return hmac.digest(secret.encode(), f"{service} {role} ".encode() + challenges, "sha256")


def answer(secret: str, service: str, challenge: bytes) -> tuple[bytes, bytes]:
    """Return the listener's reply to a challenge, and the proof that must come back."""
    own = os.urandom(CHALLENGE_BYTES)
    reply = own + _proof(secret, service, "listener", challenge + own)
    return reply, _proof(secret, service, "caller", challenge + own)


def respond(secret: str, service: str, challenge: bytes, reply: bytes) -> bytes:
    """Check the listener's reply, and return the caller's proof."""
    challenges = challenge + reply[:CHALLENGE_BYTES]
    check(reply[CHALLENGE_BYTES:], _proof(secret, service, "listener", challenges))
    return _proof(secret, service, "caller", challenges)


def check(offered: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(offered, expected):
        raise PermissionError("the other end is not part of this run")


def as_caller(connection: socket.socket, secret: str, service: str) -> None:
    connection.sendall(challenge := os.urandom(CHALLENGE_BYTES))
    reply = _read(connection, CHALLENGE_BYTES + PROOF_BYTES)
    connection.sendall(respond(secret, service, challenge, reply))


def as_listener(connection: socket.socket, secret: str, service: str) -> None:
    reply, expected = answer(secret, service, _read(connection, CHALLENGE_BYTES))
    connection.sendall(reply)
    check(_read(connection, PROOF_BYTES), expected)


def _read(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += more
    return data
