"""The hub's sockets: admits nodes, drops strangers, and reads and writes without ever waiting."""

import errno
import secrets
import selectors
import socket

from ezpz.control import handshake
from ezpz.control.events import Event, Joined, Left, Said
from ezpz.control.link import SERVICE, keep_alive
from ezpz.control.messages import Hello
from ezpz.control.wire import decode

_BLOCK = 1 << 16
# More than a node's window, so one read takes all that it has sent.
_MOST_BLOCKS = 64
_STRANGER_SECONDS = 30


class Peer:
    __slots__ = ("expected_proof", "is_proved", "node", "socket", "unread", "unsent")

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unread = self.unsent = self.expected_proof = b""
        self.is_proved = False
        self.node: int | None = None


class Connections:
    def __init__(
        self, selector: selectors.BaseSelector, interface: str, nodes: int, most_sockets: int
    ) -> None:
        self.secret = secrets.token_hex(16)
        self.nodes: dict[int, Peer] = {}
        self._selector, self._count, self._most_sockets = selector, nodes, most_sockets
        self._strangers: dict[Peer, float] = {}
        """Each with its deadline, the oldest first."""
        self.listener = socket.create_server((interface, 0), backlog=nodes + 128)
        self.listener.setblocking(False)
        keep_alive(self.listener, even_while_sending=True)  # Its connections inherit this.
        selector.register(self.listener, selectors.EVENT_READ)

    def close(self) -> None:
        self.listener.close()
        for peer in (*self.nodes.values(), *self._strangers):
            peer.socket.close()

    def accept(self, now: float) -> None:
        # Not without end, since those that have come need reading too.
        for _ in range(self._count + 128):
            try:
                peer = Peer(self.listener.accept()[0])
            except OSError as error:
                if error.errno == errno.EMFILE and self._strangers:
                    self._drop(next(iter(self._strangers)))
                return
            self._selector.register(peer.socket, selectors.EVENT_READ, peer)
            self._strangers[peer] = now + _STRANGER_SECONDS
            if len(self._strangers) + len(self.nodes) > self._most_sockets:
                self._drop(next(iter(self._strangers)))

    def drop_strangers(self, now: float) -> None:
        while self._strangers and next(iter(self._strangers.values())) < now:
            self._drop(next(iter(self._strangers)))

    def read(self, peer: Peer) -> list[Event]:
        if peer.node is None and peer not in self._strangers:  # It was dropped in this sweep.
            return []
        events: list[Event] = []
        is_open = self._receive(peer)
        try:
            if peer.is_proved or self._shake_hands(peer):
                messages, peer.unread = decode(peer.unread)
                for message in messages:
                    if peer.node is not None:
                        events.append(Said(peer.node, message))
                    else:
                        events.append(self._admit(peer, message))
        except (PermissionError, ValueError):
            is_open = False
        if not is_open:
            self._drop(peer)
            if peer.node is not None:
                events.append(Left(peer.node))
        return events

    def _receive(self, peer: Peer) -> bool:
        """Return whether the connection is still open."""
        blocks, is_open = [peer.unread], True
        try:
            for _ in range(_MOST_BLOCKS if peer.is_proved else 1):
                blocks.append(block := peer.socket.recv(_BLOCK, socket.MSG_DONTWAIT))
                if len(block) < _BLOCK:
                    is_open = bool(block)
                    break
        except BlockingIOError:
            pass
        except OSError:
            is_open = False
        peer.unread = b"".join(blocks)
        return is_open

    def _shake_hands(self, peer: Peer) -> bool:
        """Return whether the peer has now proved itself."""
        if not peer.expected_proof and len(peer.unread) >= handshake.CHALLENGE_BYTES:
            challenge = peer.unread[: handshake.CHALLENGE_BYTES]
            peer.unread = peer.unread[handshake.CHALLENGE_BYTES :]
            reply, peer.expected_proof = handshake.answer(self.secret, SERVICE, challenge)
            self.send(peer, reply)
        if peer.expected_proof and len(peer.unread) >= handshake.PROOF_BYTES:
            handshake.check(peer.unread[: handshake.PROOF_BYTES], peer.expected_proof)
            peer.unread, peer.is_proved = peer.unread[handshake.PROOF_BYTES :], True
        return peer.is_proved

    def _admit(self, peer: Peer, hello: object) -> Joined:
        if not isinstance(hello, Hello) or hello.node in self.nodes:
            raise ValueError("no new node")
        if hello.node not in range(self._count):
            raise ValueError("no node of this job")
        del self._strangers[peer]
        peer.node, self.nodes[hello.node] = hello.node, peer
        return Joined(hello.node)

    def send(self, peer: Peer, data: bytes) -> None:
        if peer.unsent:
            peer.unsent += data
            return
        peer.unsent = _send_some(peer.socket, data)
        if peer.unsent:
            self._selector.modify(peer.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, peer)

    def send_more(self, peer: Peer) -> None:
        if peer.unsent:
            peer.unsent = _send_some(peer.socket, peer.unsent)
            if not peer.unsent:
                self._selector.modify(peer.socket, selectors.EVENT_READ, peer)

    def _drop(self, peer: Peer) -> None:
        self._selector.unregister(peer.socket)
        peer.socket.close()
        peer.unsent = b""
        if peer.node is None:
            del self._strangers[peer]
        else:
            del self.nodes[peer.node]


def _send_some(connection: socket.socket, data: bytes) -> bytes:
    """Return what is left to send."""
    try:
        return data[connection.send(data, socket.MSG_DONTWAIT) :]
    except BlockingIOError:
        return data
    except OSError:  # The next read finds the connection broken.
        return b""
