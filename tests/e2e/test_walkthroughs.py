"""Follows the manual's pages as a reader does: saves their files, and types their commands."""

import os
from pathlib import Path

import pytest
from manual import PAGES, blocks
from support import BIN, run

# What each page tells its reader to expect.
SHOWN = {
    "quickstart": ["PASSED", "# History Report", "RuntimeError: a bad batch", "status 1\n"],
    "environments": ["builds paper:cuda"],
    "papers": ["Nothing differs", "Verdict: identical.", "first differs at step 1", "status 1\n"],
    "ci": ["Execution finished with 0"],
}


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", [p for p in PAGES if any(b.language == "sh" for b in blocks(p))])
def test_a_page(page, on_node, store, base_flags):
    (home := Path("store").absolute()).mkdir()
    (home / "cache").symlink_to(store.cache)
    os.environ.update(EZPZ_HOME=str(home), PATH=f"{BIN}:{os.environ['PATH']}")
    os.environ["EZPZ_STAGE_DIR"] = str(home / "stage")
    if page != "quickstart":
        os.environ["EZPZ_SHARED_HOMES"] = str(store.home)
    output = ""
    for block in blocks(page):
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "sh":
            place = on_node("n1") if "salloc" in block.text else []
            # Only the first build is told this machine's base. Later ones must find it.
            env = {"EZPZ_BASE": base_flags[1]} if base_flags and "build cpu" in block.text else {}
            result = run(*place, "bash", "-ec", block.text, env=env, timeout=400)
            output += result.stdout + result.stderr
    assert [text for text in SHOWN.get(page, ()) if text not in output] == []
    assert "Installing packages" not in output
    run("rm", "-rf", *Path().iterdir())
