"""Follows the manual's pages as a reader does: saves their files, and types their commands."""

import os
import re
from pathlib import Path

import pytest
from manual import PAGES, blocks, is_shown_in
from support import BIN, run

ON_THE_CLUSTER = re.compile(r"salloc|ezpz (submit|runs)")


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", [p for p in PAGES if any(b.language == "sh" for b in blocks(p))])
def test_a_page(page, on_node, store, base_flags):
    (home := Path("store").absolute()).mkdir()
    (home / "cache").symlink_to(store.cache)
    os.environ.update(EZPZ_HOME=str(home), PATH=f"{BIN}:{os.environ['PATH']}")
    os.environ.update(EZPZ_STAGE_DIR=str(home / "stage"), HF_HUB_DISABLE_TELEMETRY="1")
    if page != "quickstart":
        os.environ["EZPZ_SHARED_HOMES"] = str(store.home)
    (work := Path("work").absolute()).mkdir()
    output, missing, exports = "", [], ""
    for block in blocks(page):
        if block.file:
            (work / block.file).write_text(block.text)
        elif block.language == "sh":
            place = on_node("n1") if ON_THE_CLUSTER.search(block.text) else []
            # Only the first build is told this machine's base. Later ones must find it.
            env = {"EZPZ_BASE": base_flags[1]} if base_flags and "build cpu" in block.text else {}
            script = f"exec 2>&1\n{exports}{block.text}"
            output = run(*place, "bash", "-ec", script, env=env, cwd=work, timeout=400).stdout
            exports += "".join(re.findall(r"^export .*\n", block.text, re.MULTILINE))
            print(f"$ {block.text}{output}")
            assert "Installing packages" not in output
        elif block.language == "text":
            missing += [line for line in block.text.splitlines() if not is_shown_in(output, line)]
    run("rm", "-rf", *Path().iterdir())
    assert missing == []
