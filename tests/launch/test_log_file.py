"""A limit on the size of files stands for a full disk."""

from pathlib import Path

from support import no_file_beyond

from ezpz.launch import console
from ezpz.launch.console import LogFile


def open_log(warnings):
    return LogFile(Path("log").open("ab", buffering=0), warnings.append)


def test_a_disk_that_is_full_for_a_while_costs_no_line():
    lines = [f"step {step}\n".encode() for step in range(10)]
    with open_log(warnings := []) as log:
        with no_file_beyond(10):
            for line in lines[:5]:
                log.write(line)
        for line in lines[5:]:
            log.write(line)
    assert Path("log").read_bytes() == b"".join(lines) and len(warnings) == 1


def test_what_waits_is_limited_and_the_gap_is_marked(monkeypatch):
    monkeypatch.setattr(console, "_MOST_WAITING", 4)
    with open_log([]) as log:
        with no_file_beyond(0):
            for line in (b"a\n", b"b\n", b"c\n", b"d\n"):
                log.write(line)
        log.write(b"e\n")
    assert Path("log").read_text() == "a\nb\n[ezpz] 4 bytes are missing here.\ne\n"


def test_a_log_that_never_gets_room_says_what_it_lacks():
    with no_file_beyond(3), open_log(warnings := []) as log:
        log.write(b"12345")
    assert "lacks its last 2 bytes" in warnings[-1]
