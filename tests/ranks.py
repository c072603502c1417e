"""Runs a test's function as real ranks, forked from a server that has already imported torch."""

import collections
import contextlib
import errno
import faulthandler
import inspect
import multiprocessing.forkserver
import os
import pickle
import random
import runpy
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["rank_server"])

# Below the range from which the kernel gives ports to sockets that ask for any.
_PORTS = range(10_000, 15_000)
_reservations = collections.deque()


def free_port():
    """Return a port that no other test or program will take before the caller listens on it."""
    while True:
        port = random.SystemRandom().choice(_PORTS)
        reservation = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            # Other workers pass over a TCP port while its twin under UDP is taken.
            reservation.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            reservation.close()
            if error.errno != errno.EADDRINUSE:
                raise
            continue
        _reservations.append(reservation)
        if len(_reservations) > 8:
            _reservations.popleft().close()
        return port


def _rank_main(file, name, arguments, env, result):
    os.environ.clear()
    os.environ.update(env)
    log = os.open(f"{result}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGURG, log)
    try:
        import torch

        torch.set_num_threads(1)
        outcome = True, runpy.run_path(file)[name](*arguments)
    except BaseException:  # noqa: BLE001
        outcome = False, traceback.format_exc()
    sys.stdout.flush()
    Path(result).write_bytes(pickle.dumps(outcome))
    os._exit(0)


def on_ranks(count, function, *arguments, env=None, timeout=300):
    """Return what the module-level `function` returned on each rank. Their output is printed."""
    # The server is given no search path, and finds its module in the working directory.
    with contextlib.chdir(Path(__file__).parent):
        multiprocessing.forkserver.ensure_running()
    job = {
        **os.environ,
        **(env or {}),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        results = [Path(folder, str(rank)) for rank in range(count)]
        processes = []
        for rank, result in enumerate(results):
            own = {**job, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            task = (inspect.getfile(function), function.__name__, arguments, own, result)
            processes.append(_context.Process(target=_rank_main, args=task))
            processes[-1].start()
            stack.callback(processes[-1].kill)  # Also if the test is interrupted.
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            if process.is_alive():  # Its stacks go into its log.
                os.kill(process.pid, signal.SIGURG)
                process.join(1)
            process.kill()
        for result in results:
            print(Path(f"{result}.log").read_text(), end="")
        hung = False, "hung, or died"
        outcomes = [pickle.loads(r.read_bytes()) if r.exists() else hung for r in results]
    failures = [f"rank {rank}: {text}" for rank, (ok, text) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]
