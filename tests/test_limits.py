"""Every kind of file has a limit, and the command that reads it says so, in 500 MB of memory."""

import re

import pytest
from oversized import CASES, refuse
from support import EZPZ


def cases():
    for name, case in CASES.items():
        for number, form in enumerate(case.contents):
            marks = [pytest.mark.heavy] if case.loads_runtime and number else [pytest.mark.slow]
            yield pytest.param(case, case.contents[form], marks=marks, id=f"{name}, {form}")


@pytest.mark.parametrize(("case", "write"), list(cases()))
def test_it_is_refused_in_one_line(case, write):
    result = refuse(case, write)
    last = result.stderr.splitlines()[-1]
    assert result.returncode == 1 and len(last) < 500
    assert re.search("the limit|maximum nesting|nothing writes to", last)
    assert last.startswith("ezpz: error: " if case.command[0] == EZPZ else "ezpz.")
