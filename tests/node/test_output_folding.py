"""What the user sees of many ranks' output: each node's folding, and then the head node's."""

import collections
import math
import random

import pytest
from simulated_job import traceback

from ezpz.control.channel import decode_messages, encode_message
from ezpz.control.messages import RankOutput, RanksExited, RelayOutput
from ezpz.launch.stderr_dedup import StderrDeduplicator, format_rank_bitmask, ranks_to_bitmask
from ezpz.node.output_folding import STDERR, STDOUT, OutputBatcher, split_tracebacks

TRACEBACK = traceback("ValueError: bad")


class Screen:
    def __init__(self, nodes, per_node, **rules):
        self.per_node, self.transcript = per_node, StderrDeduplicator(nodes, per_node)
        rules = RelayOutput(**rules)
        self.nodes = [OutputBatcher(rules, f"n{n}", n * per_node, per_node) for n in range(nodes)]

    def write(self, rank, text, sink=STDERR):
        self.nodes[rank // self.per_node].write(rank % self.per_node, sink, text.encode(), 0)

    def flush(self, *nodes):
        """Return what is shown."""
        shown = b""
        for node in nodes or range(len(self.nodes)):
            for output in decode_messages(
                b"".join(map(encode_message, self.nodes[node].messages_due(1)))
            )[0]:
                shown += output.stdout + self.transcript.drop_repeats(node, output.stderr, 0)
        return shown.decode()


def labelled(rank, text):
    return "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines())


def test_tracebacks_that_differ_only_in_numbers_are_shown_once_with_their_count():
    screen = Screen(100, 12, folds_every_line=True)

    def error(rank):
        free = f"{rank / 8} GiB" if rank % 2 else f"{rank} MiB"
        return labelled(rank, traceback(f"OutOfMemoryError: GPU {rank % 12} has {free} free"))

    for rank in range(1200):
        screen.write(rank, f"12:00:{rank % 60:02} loading\n{error(rank)}")
    assert screen.flush() == f"12:00:00 loading\n{error(0)}"
    assert screen.transcript.repeat_summaries(math.inf) == [
        "1,200 ranks (0-1199) printed this, shown once: 12:00:00 loading (and 1 more)"
    ]


def test_tracebacks_from_different_lines_stay_apart():
    screen, other = Screen(1, 2), TRACEBACK.replace("line 1", "line 2")
    screen.write(0, TRACEBACK)
    screen.write(1, other)
    assert screen.flush() == TRACEBACK + other


def test_a_node_sends_its_ranks_like_ends_in_two_rounds():
    folding, messages = OutputBatcher(RelayOutput(interval=1), "n1", 0, 12), []
    for rank in range(12):
        folding.write(rank, STDERR, traceback(f"KeyError: {rank}").encode(), 0)
        folding.end_rank(rank, 1, 0)
        messages += folding.messages_due(0)
    assert list(map(type, messages)) == [RankOutput, RanksExited, RankOutput, RanksExited]
    assert [len(output.stderr) for output in messages[::2]] == [1, 1]
    assert [exited.local_ranks for exited in messages[1::2]] == [[0], list(range(1, 12))]


@pytest.mark.parametrize("seed", range(30))
def test_a_line_is_shown_as_often_as_its_most_frequent_writer_wrote_it(seed):
    rng, screen = random.Random(seed), Screen(3, 4, folds_every_line=True)
    shared = [f"shared {number}\n" for number in range(5)]
    texts, expected = {}, collections.Counter()
    for rank in range(12):
        lines = rng.choices([*shared, f"own {rank}\n"], k=rng.randrange(20))
        lines += [f"last {rank} {number}\n" for number in range(rng.randrange(5))]
        texts[rank] = "".join(lines)
        expected |= collections.Counter(lines)
    shown = ""
    while texts:
        rank = rng.choice(list(texts))
        cut = texts[rank].find("\n", rng.randrange(60)) + 1 or len(texts[rank])
        screen.write(rank, texts[rank][:cut])
        texts[rank] = texts[rank][cut:]
        if not texts[rank]:
            del texts[rank]
        if rng.random() < 0.3:
            shown += screen.flush(rng.randrange(3))
    assert collections.Counter((shown + screen.flush()).splitlines(keepends=True)) == expected


def test_what_is_never_folded():
    screen = Screen(1, 2)
    for sink, line in ((STDOUT, "Error on stdout\n"), (STDERR, "a plain line from few ranks\n")):
        screen.write(0, line, sink)
        screen.write(1, line, sink)
        assert screen.flush() == line * 2
    screen.write(0, "Error again\nplain\n" * 2)
    screen.write(1, "Error again\n" * 3)
    assert screen.flush() == "Error again\nplain\n" * 2 + "Error again\n"


def test_a_line_comes_again_after_thousands_of_others():
    screen = Screen(1, 1, folds_every_line=True)
    others = "".join(f"{number}\n" for number in range(5000))
    for text in ("Warning\n", others, "more\n", "Warning\n"):
        screen.write(0, text)
        assert screen.flush() == text


def test_a_prompt_waits_only_a_moment_for_its_newline():
    folding = OutputBatcher(RelayOutput(), "n1", 0, 1)
    folding.write(0, STDOUT, b"(Pdb) ", now=0)
    assert (
        folding.messages_due(0) == []
        and folding.messages_due(folding.next_send_time)[0].stdout == b"(Pdb) "
    )


def test_a_chain_of_exceptions_is_one_piece():
    chain = TRACEBACK + "\nDuring handling of the above exception, another one occurred:\n\n"
    pieces = split_tracebacks(f"a\n{chain}{TRACEBACK}b\n".encode())
    assert pieces == [(b"a\n", False), ((chain + TRACEBACK).encode(), True), (b"b\n", False)]


@pytest.mark.parametrize(
    "line",
    [
        "iter=0 loss=2",
        "Step 10 | loss 2.1",
        "Epoch [1/9]",
        "{'loss': 2.1, 'epoch': 0.02}",
        " iteration       10/  5000 |",
        "global_step: 7",
    ],
)
def test_progress_as_training_programs_print_it(line):
    folding = OutputBatcher(RelayOutput(looks_for_progress=True), "n1", 0, 1)
    folding.write(0, STDOUT, b"max_steps=100 warmup_step=5 epochs: 3\n", 0)
    folding.write(0, STDERR, traceback("KeyError: step 5").encode(), 0)
    assert not folding.messages_due(1)[0].shows_progress
    folding.write(0, STDOUT, f"{line}\n".encode(), 1)
    assert folding.messages_due(1)[0].shows_progress


def test_ranks_are_named_briefly():
    assert format_rank_bitmask(ranks_to_bitmask([7])) == "rank 7"
    assert format_rank_bitmask(ranks_to_bitmask([0, 1, 2, 9])) == "4 ranks (0-2,9)"
    many = format_rank_bitmask(ranks_to_bitmask(range(0, 120_000, 2)))
    assert many.startswith("60,000 ranks (0,2,4,") and many.endswith(",...)") and len(many) < 80


def test_a_ranks_own_repeats_are_all_shown_whichever_end_forgets_them():
    folding, transcript = (
        OutputBatcher(RelayOutput(folds_every_line=True), "n1", 0, 1),
        StderrDeduplicator(1, 1),
    )
    shown = b""
    for step in range(6000):
        now = step / 10 + (100 if step > 1000 else 0)
        transcript.repeat_summaries(now)
        text = f"step {step}\n" if step % 10 else "Warning\n"
        folding.write(0, STDERR, text.encode(), now)
        shown += transcript.drop_repeats(0, folding.messages_due(now)[0].stderr, now)
    assert shown.count(b"Warning\n") == 600
