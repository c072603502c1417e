import importlib
import sys
from pathlib import Path

import pytest
from support import BIN, ROOT, run

import ezpz

MODULES = [
    *("checkpoint", "configs", "distributed", "flops", "history"),
    *("log", "profile", "tp", "tracker", "utils"),
]


def test_importing_is_light_and_leaves_no_trace(tmp_path):
    code = """
import sys
sys.addaudithook(lambda event, _: event.startswith("socket.conn") and print(event))
import ezpz, os
ezpz.get_logger("a"), ezpz.get_rank(), ezpz.get_world_size(), hasattr(ezpz, "nothing")
print("torch" in sys.modules, os.environ["EZPZ_VERSION"] == ezpz.__version__)"""
    assert run(sys.executable, "-c", code).stdout == "False True\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_also_at_the_top(name):
    module = importlib.import_module(f"ezpz.{name}")
    assert getattr(ezpz, name) is module
    own = [public for public in vars(module) if "_parallel" in public]  # `tp` lists none.
    for public in getattr(module, "__all__", own):
        assert getattr(ezpz, public) is getattr(module, public) and public in dir(ezpz)


def test_the_manual_names_every_public_name():
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    groups = ("get_tensor_par", "get_data_par", "get_pipeline_par", "get_context_par")
    assert [
        name for name in ezpz.__all__ if name not in manual and not name.startswith(groups)
    ] == []


@pytest.mark.heavy
@pytest.mark.slow
def test_a_type_checker_sees_every_public_name():
    lines = ["import ezpz", *(f"ezpz.{name}" for name in ezpz.__all__), "ezpz.no_such_name"]
    Path("user.py").write_text("\n".join(lines))
    result = run(BIN / "mypy", Path("user.py").absolute(), cwd=ROOT, status=1, timeout=500)
    assert "Found 1 error" in result.stdout and "no_such_name" in result.stdout
