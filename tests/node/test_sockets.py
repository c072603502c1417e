"""What a process moves over TCP."""

import os
import socket

from ezpz.node.sockets import SocketTraffic


def test_only_a_busy_connection_of_its_own_counts():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        with client, server.accept()[0] as peer:
            traffic, moved = SocketTraffic(), []
            traffic.look()
            for size in (100, 50_000):
                client.sendall(bytes(size))
                peer.recv(size, socket.MSG_WAITALL)
                traffic.look()
                moved.append(traffic.moved_by([os.getpid()]))
            # The sender's share counts once it is acknowledged.
            assert moved[0] == 0 and 50_000 <= moved[1] <= 100_200
            assert traffic.moved_by([os.getppid()]) == 0
