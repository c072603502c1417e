"""`ezpz init`, `add` and `lock`, with the real uv. It asks the package index."""

import os
from pathlib import Path

import pytest
from support import BIN, ezpz, refusal, run
from wheels import make_wheel

from ezpz.images.recipe import load_recipe, parse_pins
from ezpz.store import sha256_of

pytestmark = pytest.mark.slow

TORCH = load_recipe("cpu").torch.partition("+")[0]


@pytest.fixture(autouse=True)
def index(tmp_path, sandbox):
    """Made-up packages, and an empty folder in place of PyTorch's index."""
    (tmp_path / "vendors").mkdir()
    (tmp_path / "index").mkdir()
    os.environ["EZPZ_TORCH_INDEX"] = (tmp_path / "vendors").as_uri()
    os.environ["PIP_FIND_LINKS"] = str(tmp_path / "index")


def versions():
    return {name: pin.version for name, pin in parse_pins(Path("ezpz.lock").read_text()).items()}


def uv_project(*dependencies):
    Path("pyproject.toml").write_text(
        f'[project]\nname = "lab"\nversion = "1"\nrequires-python = "==3.11.*"\n'
        f"dependencies = {list(dependencies)}"
    )


def test_a_uv_locks_pins_are_kept_and_what_torch_forces_is_named():
    uv_project("einops", "torch", "torchvision")
    pins = ("einops==0.7.0", "torch==2.5.1", "torchvision==0.20.1")
    run(BIN / "uv", "lock", "--python", BIN / "python", *(f"-P{pin}" for pin in pins))
    before = {name: Path(name).read_bytes() for name in ("pyproject.toml", "uv.lock")}
    said = ezpz("init", "--vendor", "cuda").stderr
    assert "asks for torch==2.5.1, and gets" in said and "ezpz needs 2.9 or newer" in said
    assert f"sympy==1.13.1 becomes {versions()['sympy']}: it must suit torch {TORCH}" in said
    assert f"torchvision==0.20.1 becomes {versions()['torchvision']}: it must suit" in said
    assert versions()["einops"] == "0.7.0" and said.count("becomes") == 2
    assert not [name for name in versions() if name.startswith(("nvidia-c", "triton"))]

    written = Path("ezpz.toml").read_text()
    assert "stays as it is" in ezpz("init").stdout and Path("ezpz.toml").read_text() == written
    assert "change `vendor` in it" in refusal("init", "--vendor", "cpu")
    assert before == {name: Path(name).read_bytes() for name in before}


def test_a_pylock_and_a_torch_that_can_be_had_are_kept():
    Path("wanted.in").write_text("einops==0.7.0\ntorch==2.9.1")
    run(BIN / "uv", "pip", "compile", "wanted.in", "--python", BIN / "python", "-o", "pylock.toml")
    (said,) = ezpz("init", "--vendor", "cuda").stderr.splitlines()
    assert "left out: triton, nvidia-" in said
    assert "# torch: 2.9.1\n" in Path("ezpz.lock").read_text() and versions()["einops"] == "0.7.0"
    assert "triton" not in versions()


def test_torchvision_is_the_vendors_build_or_there_is_no_lock():
    make_wheel("index", "ezpz_test_models", "1", ["torchvision", "triton"])
    Path("ezpz.toml").write_text('vendor = "cuda"\npackages = ["ezpz-test-models"]')
    ezpz("lock")
    version = versions()["torchvision"]
    Path("ezpz.lock").unlink()
    Path("ezpz.toml").write_text(
        f'vendor = "rocm"\ntorch = "{TORCH}+rocm7.2"\npackages = ["ezpz-test-models"]'
    )
    assert f"needs torchvision {version}+rocm7.2, and neither" in refusal("lock")
    assert not Path("ezpz.lock").exists()

    wheel = make_wheel("vendors/rocm7.2/torchvision", "torchvision", f"{version}+rocm7.2")
    link = f"{wheel.name}#sha256={sha256_of(wheel)}"
    wheel.with_name("index.html").write_text(f'<a href="{link}">{wheel.name}</a>')
    ezpz("lock")
    assert versions()["torchvision"] == f"{version}+rocm7.2" and "triton" not in versions()
    assert sha256_of(wheel) in Path("ezpz.lock").read_text()


def test_the_lock_is_for_the_images_python():
    make_wheel("index", "ezpz_test_new", "1", python=">=3.12")
    text = 'vendor = "cpu"\npackages = ["ezpz-test-new"]\n'
    Path("ezpz.toml").write_text(text)
    assert refusal("lock").endswith("set python in ezpz.toml")
    for line in ('base = "python:3.12-slim"', 'python = "3.13"'):
        Path("ezpz.toml").write_text(text + line)
        ezpz("lock")
        assert versions()["ezpz-test-new"] == "1"


def test_add_keeps_the_rest_of_the_file_and_changes_nothing_if_it_fails():
    Path("ezpz.toml").write_text('# mine\nvendor = "cpu"  # for now\n\n[env]\nA = "1"\n')
    ezpz("add", "einops==0.7.0")
    ezpz("add", "Einops==0.8.0")
    text = Path("ezpz.toml").read_text()
    assert text.startswith('# mine\nvendor = "cpu"  # for now\npackages = ["Einops==0.8.0"]\n')
    assert "cannot resolve" in refusal("add", "einops==0.0.1234")
    assert "cannot read 'a=1'" in refusal("add", "a=1")
    assert "netrc" in refusal("add", "a @ git+https://me:made-up@example.test/a")
    assert Path("ezpz.toml").read_text() == text and versions()["einops"] == "0.8.0"
    assert sorted(path.name for path in Path().glob("*ezpz.*")) == ["ezpz.lock", "ezpz.toml"]


def test_a_bad_file_leaves_nothing_behind_and_a_launch_on_the_host_names_the_image():
    Path("requirements.txt").write_text("einops\nnumpy=1")
    assert "requirements.txt, line 2" in refusal("init", "--vendor", "cpu")
    assert not Path("ezpz.toml").exists()
    Path("ezpz.toml").write_text('name = "lab"\nvendor = "cpu"')
    assert ezpz("launch", "true").stderr.count("the project's image, lab:cpu") == 1


def test_only_the_pins_that_torch_contradicts_move_and_none_vanishes_in_silence():
    Path("r.txt").write_text("sympy==1.13.1\nnetworkx==3.2.1\nnvidia-nccl-cu12==2.21.5")
    settings = f'vendor = "cpu"\ntorch = "{TORCH}"\nrequirements = "r.txt"\n'
    Path("ezpz.toml").write_text(settings + 'packages = ["nvidia-nvtx-cu12==12.4.127"]')
    said = ezpz("lock").stderr
    assert said.count("becomes") == 1 and "left out: nvidia-nccl-cu12\n" in said
    assert versions()["networkx"] == "3.2.1" and "nvidia-nvtx-cu12" in versions()
    Path("r.txt").write_text("fsspec==2099.1")
    said = ezpz("lock").stderr
    assert "no version of fsspec==2099.1" in said and "suit torch" not in said
