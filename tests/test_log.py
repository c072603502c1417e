import io
import json
import os
import re
import sys
from pathlib import Path

import pytest
from support import run

import ezpz


def test_rank_0_prints_and_keeps_json():
    Path("jobs").mkdir()
    Path("jobs/train.py").write_text(
        "import ezpz\nezpz.get_logger('a')\nlog = ezpz.get_logger('a')\n"
        "log.debug('quiet')\nlog.info('loss [%s]', 1)"
    )
    output = run(sys.executable, "jobs/train.py", env={"EZPZ_LOG_TIMESTAMP": "now"}).stdout
    assert re.fullmatch(r"\[[-\d]+ [:\d]+\]\[I\]\[jobs/train:5:<module>\] loss \[1\]\n", output)
    record = json.loads(Path("logs/train/now-rank0.jsonl").read_text())
    assert [record[key] for key in ("message", "level", "line")] == ["loss [1]", "INFO", 5]


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ("RANK=1", {}, "critical"),
        ("RANK=1 LOG_FROM_ALL_RANKS=1", {}, "[1] info [1] critical"),
        ("RANK=1", {"rank_zero_only": False}, "[1] info [1] critical"),
        ("EZPZ_LOG_LEVEL=debug LOG_LEVEL=ERROR", {}, "debug info critical"),
        ("LOG_LEVEL=ERROR EZPZ_LOG_SHOW_LEVEL=1", {}, "[C] critical"),
        ("LOG_LEVEL=ERROR EZPZ_LOG_SHOW_TIME=1 EZPZ_LOG_TIME_FORMAT=noon", {}, "[noon] critical"),
    ],
)
def test_who_prints_what(variables, options, expected, capsys):
    os.environ.update((word.split("=") for word in variables.split()), EZPZ_LOG_PREFIX_STYLE="none")
    logger = ezpz.get_logger("test", **options)
    for level in ("debug", "info", "critical"):
        getattr(logger, level)(level)
    assert capsys.readouterr().out.split() == expected.split()


def test_a_file_logger():
    ezpz.get_file_logger("to-file", fname="notes")
    ezpz.get_file_logger("to-file", fname="notes").info("once")
    assert Path("notes.log").read_text().count("once") == 1


def test_an_unknown_level_is_named():
    with pytest.raises(ValueError, match="unknown log level 'loud'"):
        ezpz.get_logger("test", "loud")


def test_a_line_is_logged_under_an_ascii_locale(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    ezpz.get_logger("ascii").info("λ=1(±2)")
    assert written.getvalue().endswith(b"\\u03bb=1(\\xb12)\n")
