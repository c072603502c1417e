"""What a broadcast is compared with: `receive`, `send FILE HOST`, `relay FILE` or `bcast FILE`."""

import contextlib
import hashlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

PORT, PIECE = 7700, 8 << 20
role, *arguments = sys.argv[1:]


def pass_on(read_into: Callable[[memoryview], int], host: str | None, copy: str | None) -> None:
    """The least that a node can do: read, hash, write and send each byte once."""
    piece, digest, onward = memoryview(bytearray(256 << 10)), hashlib.sha256(), None
    while host and not onward:
        with contextlib.suppress(ConnectionRefusedError):
            onward = socket.create_connection((host, PORT))
        time.sleep(0.02)
    descriptor = copy and os.open(copy, os.O_WRONLY | os.O_CREAT)
    while count := read_into(piece):
        digest.update(piece[:count])
        if descriptor:
            os.write(descriptor, piece[:count])
        if onward:
            onward.sendall(piece[:count])
    if onward:
        onward.close()


if role == "relay":  # A chain, whose source is on the first node.
    number, last = int(os.environ["SLURM_NODEID"]) + 1, int(os.environ["SLURM_STEP_NUM_NODES"])
    with socket.create_server(("", PORT)) as server, Path(arguments[0]).open("rb", 0) as file:
        if number == 1:
            threading.Thread(target=pass_on, args=(file.readinto, "n1", None)).start()
        before, after = server.accept()[0], f"n{number + 1}" if number < last else None
        pass_on(lambda piece: before.recv_into(piece, 0, socket.MSG_WAITALL), after, "/tmp/copy")
elif role == "receive":
    with socket.create_server(("", PORT)) as server, Path("/tmp/copy").open("wb") as file:
        print("listening", flush=True)
        connection = server.accept()[0]
        while data := connection.recv(1 << 20):
            file.write(data)
    Path("/tmp/copy").unlink()
elif role == "send":
    started = time.perf_counter()
    with (
        socket.create_connection((arguments[1], PORT)) as link,
        Path(arguments[0]).open("rb") as file,
    ):
        link.sendfile(file)
        link.shutdown(socket.SHUT_WR)
        link.recv(1)
    print(time.perf_counter() - started)
else:
    from mpi4py import MPI

    world, source, piece = MPI.COMM_WORLD, Path(arguments[0]), bytearray(PIECE)
    with source.open("rb") as reader, Path("/tmp/copy").open("wb") as writer:
        for _ in range(source.stat().st_size // PIECE):
            if world.rank == 0:
                reader.readinto(piece)
            world.Bcast(piece)
            writer.write(piece)
