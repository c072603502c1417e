import os
import resource
import socket
import struct
import time
from pathlib import Path

import pytest
from support import wait_for

from ezpz.common.errors import EzpzError
from ezpz.control import channel
from ezpz.control.messages import BROADCAST_SOURCE, BroadcastParentLost, BroadcastRoute
from ezpz.yeet import chunks, tcp
from ezpz.yeet.chunks import ChunkStore
from ezpz.yeet.sources import FileSource
from ezpz.yeet.tcp import TcpTransport

DATA = os.urandom(500_000)


@pytest.fixture
def source():
    Path("source").write_bytes(DATA)
    server = tcp.ChunkServer(source := FileSource(Path("source")), "secret", "127.0.0.1")
    source.address = ("127.0.0.1", server.port)
    yield source
    server.close()


def pull(source, secret="secret", parents=(BROADCAST_SOURCE, BROADCAST_SOURCE), addresses=()):
    """Like the CLI, this names the source again whenever a parent is lost."""
    store = ChunkStore(Path("data"), Path("digests"), len(DATA))
    store.load_earlier_chunks()
    store.lost = []

    def tell(message):
        if isinstance(message, BroadcastParentLost):
            store.lost.append(message)
            transport.follow_route(BroadcastRoute(2, [BROADCAST_SOURCE, BROADCAST_SOURCE]))

    transport = TcpTransport(store, secret, [*addresses, source.address], tell)
    transport.follow_route(BroadcastRoute(1, parents))
    return store


def test_a_second_run_fetches_only_what_is_missing_or_damaged(source):
    first = pull(source, parents=[BROADCAST_SOURCE, None])
    wait_for(lambda: not first.missing(chunks.chunk_indexes_by_connection(len(DATA))[0]))
    with Path("data").open("r+b") as file:
        file.write(b"damage")
    second = pull(source)
    second.wait_for_all_chunks()
    assert Path("data").read_bytes() == DATA
    assert first.received + second.received == len(DATA) + chunks.chunk_size(len(DATA))


def test_a_peer_without_the_secret_gets_nothing(source):
    with pytest.raises(EzpzError, match="not part of this run"):
        pull(source, "guess").wait_for_all_chunks()
    assert source.bytes_read == 0


def test_a_source_that_the_fast_network_does_not_reach_is_asked_by_the_other(source):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        pull(source, addresses=[closed.getsockname()]).wait_for_all_chunks()
    assert Path("data").read_bytes() == DATA


def test_a_copy_that_has_rotted_is_reported_and_its_chunk_taken_elsewhere(source):
    pull(source).wait_for_all_chunks()
    Path("data").rename("rotten").write_bytes(DATA[:-1] + bytes([DATA[-1] ^ 1]))
    copy = ChunkStore(Path("rotten"), Path("digests").rename("its"), len(DATA), is_whole=True)
    server = tcp.ChunkServer(copy, "secret", "127.0.0.1")
    store = pull(source, parents=[("127.0.0.1", server.port)] * 2)
    store.wait_for_all_chunks()
    server.close()
    assert Path("data").read_bytes() == DATA
    assert [lost.corrupt_from for lost in store.lost] == [("127.0.0.1", server.port)]


def test_a_server_that_ran_out_of_descriptors_accepts_again(source):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    first, second = socket.socket(), socket.socket()
    with first, second:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, hard))
        try:
            for connection in (first, second):  # An accept that waits already has its number.
                connection.connect(source.address)
            time.sleep(0.05)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    pull(source).wait_for_all_chunks()
    assert Path("data").read_bytes() == DATA


@pytest.mark.parametrize("request_", [struct.pack("!I", 2**31 - 1), struct.pack("!II", 1, 999)])
def test_a_request_beyond_the_limits_is_dropped(source, request_):
    with socket.create_connection(source.address, 2) as connection:
        channel.handshake_as_client(connection, "secret", "chunks")
        connection.sendall(request_)
        assert connection.recv(1) == b""
