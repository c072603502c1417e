"""A stand-in for mpiexec and its nodes: real connections and folding, but no processes.

SCALE_SCENARIO says what the ranks of a job's first attempt do. Later attempts end well at once.
"""

import heapq
import itertools
import math
import os
import selectors
import signal
import socket
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.common.processes import open_file_limit_needed, raise_open_file_limit
from ezpz.control import channel, messages
from ezpz.control.channel import CONTROL_SERVICE, ControlAddress, decode_messages, encode_message
from ezpz.node import stacks
from ezpz.node.output_folding import STDERR, STDOUT, OutputBatcher

WORKERS = 2
HEALTHY = ("clean", "clean on stderr", "silent")
FRAMES = "".join(
    f'  File "/venv/lib/python3.11/site-packages/torch/nn/modules/module.py", line {1700 + n}, '
    "in _call_impl\n    return forward_call(*args, **kwargs)\n"
    for n in range(14)
)
WAITING = f'{FRAMES}  File "/venv/torch/distributed/distributed_c10d.py", line 30 in all_reduce\n'
LOADING = '  File "train.py", line 12 in load_batch\n'

_agenda: list[tuple[float, int, Callable[[], None]]] = []
_numbers = itertools.count()


def later(seconds: float, action: Callable[[], None]) -> None:
    heapq.heappush(_agenda, (time.monotonic() + seconds, next(_numbers), action))


def out_of_memory(rank: int) -> bytes:
    error = (
        f"torch.OutOfMemoryError: XPU out of memory. Tried to allocate {rank % 97 + 1}.00 MiB. "
        f"GPU {rank % 12} has a total capacity of 63.98 GiB of which {rank / 1000:.2f} MiB is free."
    )
    lines = f"Traceback (most recent call last):\n{FRAMES}{error}".split("\n")
    return "".join(f"[rank{rank}]: {line}\n" for line in lines).encode()


class Node:
    lines = checksum = notices = 0
    """Of all that this worker's ranks have printed, and the SIGUSR1s that its nodes have got."""

    def __init__(self, index: int, host: str, hub: ControlAddress) -> None:
        self.index, self.host, self.secret = index, host, hub.secret
        self.socket = socket.create_connection((hub.hosts[0], hub.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.challenge, self.unread = os.urandom(channel.CHALLENGE_BYTES), b""
        self.socket.sendall(self.challenge)
        self.running: list[int] = []
        self.step = 0

    def read(self) -> bool:
        """Return whether the connection is still open."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            return False
        if self.challenge:
            proof = channel.answer_server_proof(self.secret, CONTROL_SERVICE, self.challenge, data)
            self.socket.sendall(proof + encode_message(messages.AgentHello(self.index)))
            self.challenge = b""
        else:
            orders, self.unread = decode_messages(self.unread + data)
            for order in orders:
                self.obey(order)
        return bool(data)

    def obey(self, order: messages.Message) -> None:
        match order:
            case messages.RelayOutput():
                self.rules, self.credit = order, order.window
            case messages.PrepareJob():
                self.job = order
                self.tasks, self.first_rank = order.tasks, self.index * order.tasks
                is_first = order.env["TORCHELASTIC_RESTART_COUNT"] == "0"
                self.scenario = os.environ["SCALE_SCENARIO"] if is_first else "idle"
                self.send(messages.NodeReady(self.host, rendezvous=(self.host, 29500)))
            case messages.TryMasterAddresses(addresses, _):
                self.send(messages.MasterAddressReached(addresses[0]))
            case messages.StartRanks():
                self.folding = OutputBatcher(self.rules, self.host, self.first_rank, self.tasks)
                self.running, self.credit = list(range(self.tasks)), self.rules.window
                later(self.index % 100 / 100, self.take_a_step)
                self.stepped_at = time.monotonic()
                later(self.job.look_seconds + self.index % 100 / 100, self.report)
            case messages.EndJob(keeps_memory):
                self.send(*[] if keeps_memory else [messages.MemoryFolderRemoved()])
                self.socket.shutdown(socket.SHUT_WR)
            case messages.CallFunction():  # To remove a lost node's memory folder.
                self.send(messages.CallResult(None))
            case messages.AckRankOutput(size):
                self.credit += size
            case messages.CollectStacks() if self.running:
                ranks = (self.first_rank + rank for rank in self.running)
                stuck = int(os.environ["SCALE_GUILTY_RANK"])
                self.send(
                    stacks.group_ranks_by_stack(
                        {r: LOADING if r == stuck else WAITING for r in ranks}
                    )
                )
            case messages.SignalRanks(signal.SIGUSR1):
                Node.notices += 1
            case messages.SignalRanks(number) if (
                self.scenario != "alike"
            ):  # There all end by themselves.
                self.end_all(128 + number)

    def take_a_step(self) -> None:
        guilty_node, guilty_rank = divmod(int(os.environ["SCALE_GUILTY_RANK"]), self.tasks)
        is_time = self.step == int(os.environ["SCALE_STEPS"])
        if not self.running or (is_time and self.scenario == "hang"):
            return
        if self.scenario == "idle" or (is_time and self.scenario in HEALTHY):
            self.end_all(0)
        elif is_time and self.scenario == "alike":
            self.end_all(1, out_of_memory)
        elif is_time and self.index == guilty_node and self.scenario == "rank fails":
            self.end([guilty_rank], 1, lambda _: b"RuntimeError: uncorrectable ECC error\n")
        elif is_time and self.index == guilty_node:
            self.running = []
            self.flush(math.inf)
            self.socket.shutdown(socket.SHUT_WR)
        elif self.credit <= 0:  # The ranks wait for their pipes.
            later(0.1, self.take_a_step)
        else:
            self.print_lines()
            later(1, self.take_a_step)

    def print_lines(self) -> None:
        now, sink = time.monotonic(), STDERR if self.scenario == "clean on stderr" else STDOUT
        printing = [] if self.scenario == "silent" else self.running
        for local_rank in printing:
            rank = self.first_rank + local_rank
            line = b"[12:00:00][I][train] rank=%d step=%d loss=%.6f dt=0.251 tokens/s=%d\n" % (
                *(rank, self.step, 1 / (rank + self.step + 1), 4000 + rank % 50),
            )
            self.folding.write(local_rank, sink, line, now)
            Node.checksum += zlib.crc32(line)
        Node.lines += len(printing)
        self.step, self.stepped_at = self.step + 1, now
        self.flush(now)

    def report(self) -> None:
        """Send what a node's monitor would. In a hang, all ranks but the guilty one wait."""
        if not self.running:
            return
        quiet, now = time.monotonic() - self.stepped_at, time.time()
        ranks = [self.first_rank + rank for rank in self.running]
        groups, entered = [(ranks, "is running", "", 0.0, 0.0, 0.0)], {}
        if quiet > 2 and self.scenario == "hang":
            stuck = [rank for rank in ranks if rank == int(os.environ["SCALE_GUILTY_RANK"])]
            rest = [rank for rank in ranks if rank not in stuck]
            kinds = [(rest, "a collective", self.step + 1), (stuck, "", self.step)]
            groups = [(own, "is idle", waits, *[quiet] * 3) for own, waits, _ in kinds if own]
            entered = {"0": {count: own for own, _, count in kinds if own}}
        steps = messages.StepFacts(self.step, 0, 1.0, now - self.step, now - quiet)
        waiting = (0.2, ranks[0], 0.25 * len(ranks), len(ranks), 100)
        facts = (tuple(steps), groups, entered, [], 8 << 30, 60 << 30, waiting)
        self.send(messages.NodeProgress(quiet, True, True, *facts))
        later(self.job.report_seconds, self.report)

    def end_all(self, status: int, last_words: Callable[[int], bytes] | None = None) -> None:
        """One rank is the first, and the others follow a moment later."""
        self.end(self.running[:1], status, last_words)
        later(0.1, lambda: self.end(list(self.running), status, last_words))

    def end(self, ranks: list[int], status: int, last_words: Callable[[int], bytes] | None) -> None:
        now = time.monotonic()
        for rank in ranks:
            if last_words:
                self.folding.write(rank, STDERR, last_words(self.first_rank + rank), now)
            self.running.remove(rank)
            self.folding.end_rank(rank, status, now)
            self.flush(now)
        if ranks and not self.running:
            self.send(messages.NodeIdle())

    def flush(self, now: float) -> None:
        due = self.folding.messages_due(now, room=self.credit)
        self.credit -= sum(one.size for one in due if isinstance(one, messages.RankOutput))
        self.send(*due)
        if self.scenario == "hang" and (wait := self.folding.next_send_time - now) < math.inf:
            later(wait, lambda: self.flush(time.monotonic()))

    def send(self, *due: messages.Message) -> None:
        if due:
            self.socket.sendall(b"".join(map(encode_message, due)))


def work(hosts: dict[int, str]) -> None:
    hub, selector = ControlAddress.parse(os.environ[ADDRESS_VARIABLE]), selectors.DefaultSelector()
    raise_open_file_limit(open_file_limit_needed(len(hosts)))
    for index, host in hosts.items():
        node = Node(index, host, hub)
        selector.register(node.socket, selectors.EVENT_READ, node)
    while selector.get_map():
        wait = max(0, _agenda[0][0] - time.monotonic()) if _agenda else None
        for key, _ in selector.select(wait):
            if not key.data.read():
                selector.unregister(key.fileobj)
                key.data.running = []
                key.data.socket.close()
        now = time.monotonic()
        while _agenda and _agenda[0][0] <= now:
            heapq.heappop(_agenda)[2]()
    with Path("printed").open("a") as file:
        print(Node.lines, Node.checksum, Node.notices, file=file)


def main(words: list[str]) -> None:
    if words == ["--version"]:
        print("HYDRA")
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The count of lines is written last.
    listed = Path(words[words.index("-f") + 1]).read_text().split()
    hosts = list(enumerate(line.partition(":")[0] for line in listed))
    for worker in range(WORKERS):
        if not os.fork():
            work(dict(hosts[worker::WORKERS]))
            os._exit(0)
    sys.exit(any([os.wait()[1] for _ in range(WORKERS)]))  # noqa: C419 (wait for all)


if __name__ == "__main__":
    main(sys.argv[1:])
