import os
import socket
import struct
from pathlib import Path

import pytest

from ezpz.control import handshake
from ezpz.errors import EzpzError
from ezpz.yeet import tcp, topology
from ezpz.yeet.chunks import ChunkStore
from ezpz.yeet.sources import FileSource

DATA = os.urandom(500_000)


@pytest.fixture
def source():
    Path("source").write_bytes(DATA)
    server = tcp.Server(source := FileSource(Path("source")), "secret", "127.0.0.1")
    source.address = ("127.0.0.1", server.port)
    yield source
    server.close()


def pull(source, secret, lanes=slice(None)):
    store = ChunkStore(Path("data"), Path("digests"), len(DATA))
    store.recover()
    for lane in topology.lanes(len(DATA))[lanes]:
        tcp.pull(store, lane, [], source.address, secret, print)
    return store


def test_a_second_run_fetches_only_what_is_missing_or_damaged(source):
    first = pull(source, "secret", slice(1))
    with Path("data").open("r+b") as file:
        file.write(b"damage")
    second = pull(source, "secret")
    second.wait()
    assert Path("data").read_bytes() == DATA
    assert first.received + second.received == len(DATA) + topology.chunk_size(len(DATA))


def test_a_peer_without_the_secret_gets_nothing(source):
    with pytest.raises(EzpzError, match="not part of this run"):
        pull(source, "guess").wait()
    assert source.bytes_read == 0


@pytest.mark.parametrize("request_", [struct.pack("!I", 2**31), struct.pack("!II", 1, 999)])
def test_a_request_beyond_the_limits_is_dropped(source, request_):
    with socket.create_connection(source.address, 2) as connection:
        handshake.as_caller(connection, "secret", "chunks")
        connection.sendall(request_)
        assert connection.recv(1) == b""
