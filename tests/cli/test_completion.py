"""The completion script, in a real bash."""

import functools
from pathlib import Path

import pytest
from support import ezpz, run


@functools.cache
def script():
    return ezpz("completion", "bash").stdout


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ezpz la", ["launch"]),
        ("ezpz image ex", ["export"]),
        ("ezpz image export --record a.json --with", ["--with-inputs"]),
        ("ezpz launch -np 2 --ima", ["--image"]),
        ("ezpz launch pyth", []),
        ("ezpz launch -- python3 --ima", []),
    ],
)
def test_what_tab_offers(line, offered):
    Path("script").write_text(script())
    press = 'COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _ezpz; echo "${COMPREPLY[@]}"'
    assert (
        run("bash", "-c", f". ./script; {press}", "bash", *line.split()).stdout.split() == offered
    )
