"""From `ezpz init` to training, for the projects in tests/projects."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from support import BIN, EZPZ, ROOT, ezpz, heavy, run, wait_for
from wheels import make_wheel

pytestmark = pytest.mark.timeout(1200)


def copy_project(name):
    shutil.copytree(ROOT / "tests/projects" / name, ".", dirs_exist_ok=True)


def result(output):
    ranks, loss, *versions = re.search(r"^RESULT (.*)", output.stdout, re.MULTILINE)[1].split()
    return int(ranks), pytest.approx(float(loss), rel=1e-4), versions


@pytest.mark.parametrize(
    ("name", "command", "versions"),
    [
        ("uv", ["lab-train"], ["1.2.3", "0.7.0"]),
        heavy("conda", ["python3", "train.py"], ["4.66", "0.8.0"]),
        heavy("lightning", ["python3", "train.py"], ["1.3.2"]),
    ],
)
def test_a_project_trains_on_two_nodes(
    name, command, versions, job, builds_here, elsewhere, shared
):
    copy_project(name)
    if name == "uv":
        run(BIN / "uv", "lock", "--python", BIN / "python", "-Peinops==0.7.0", "-Ptorch==2.13.0")
    if name == "conda":
        (elsewhere / "rows.csv").write_text("".join(f"{x},{2 * x}\n" for x in range(8)))
        Path("data").symlink_to(elsewhere)
    print(ezpz("init", "--vendor", "cpu").stderr)
    # The nodes have no route to an index, so the build is here.
    stage = {"EZPZ_STAGE_DIR": shared / "stage"}  # A copy in this machine's /tmp would stay there.
    alone = ezpz("launch", "--image", ".", "--", *command, env=stage, timeout=900)
    assert "Installing packages" not in alone.stderr and "warning" not in alone.stderr
    more = ["nodes=2"] if name == "lightning" else []
    both = run(*job("slurm"), EZPZ, "launch", "--image", ".", "--", *command, *more)
    assert "building" not in both.stderr
    assert result(both) == (2, result(alone)[1].expected, versions)


@pytest.mark.heavy
def test_a_package_of_the_projects_own_index_reaches_the_image(image, builds_here):
    wheel = make_wheel("index/einops", "einops", "0.0.1")
    wheel.with_name("index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    Path("pyproject.toml").write_text(
        '[project]\nname = "lab"\nversion = "1"\ndependencies = ["einops"]\n'
        '[[tool.uv.index]]\nurl = "./index"'
    )
    ezpz("init", "--vendor", "cpu")
    code = "import einops; print(einops.VERSION)"
    assert ezpz("launch", "--image", ".", "python3", "-c", code, timeout=900).stdout == "0.0.1\n"


@pytest.mark.heavy
def test_the_image_follows_the_project_and_a_mismatch_stops_its_build(image, builds_here):
    Path("setup.py").write_text(
        "from setuptools import setup\n"
        "setup(name='old', version='4.5', py_modules=['old'],"
        " entry_points={'console_scripts': ['old = old:main']})"
    )
    Path("old.py").write_text("def main(): print('first')")
    ezpz("init", "--vendor", "cpu")
    assert ezpz("launch", "--image", ".", "old", timeout=600).stdout == "first\n"
    Path("old.py").write_text("def main(): print('edited')")
    again = ezpz("launch", "--image", ".", "old")
    assert again.stdout == "edited\n" and "building" not in again.stderr
    assert not list(Path().glob("*.egg-info"))

    ezpz("add", make_wheel(".", "needs_gpu", "1", code="raise OSError('libcuda.so.1: not found')"))
    assert "`import needs_gpu` fails" in ezpz("shell", "--image", ".", "true", timeout=600).stderr
    code = "raise RuntimeError('operator torchvision::nms does not exist')"
    ezpz("add", make_wheel(".", "misfit", "1", code=code))
    error = ezpz("launch", "--image", ".", "true", status=1, timeout=600).stderr
    assert "misfit was built for another torch" in error


def test_data_elsewhere_is_seen(image, elsewhere):
    for name in ("linked", "argument", "hub", "cached", "asked", "listed", "work", "unknown"):
        (elsewhere / name).mkdir()
        (elsewhere / name / "file").write_text(f"{name}\n")
    Path("data").mkdir()
    Path("data/mine").symlink_to(elsewhere / "linked")
    Path("home/.cache").mkdir(parents=True)
    Path("home/.cache/torch").symlink_to(elsewhere / "cached")
    Path("ezpz.toml").write_text(
        f'vendor = "cpu"\nbind = ["{elsewhere}/listed:/listed:ro"]\nenv = {{ WORD = "$HOME!" }}'
    )
    env = {"HF_HOME": elsewhere / "hub", "HOME": Path("home").absolute(), "XDG_CACHE_HOME": ""}
    script = 'cat data/mine/file "${1#*=}" ~/.cache/torch/file /listed/file; touch "$HF_HOME/new"'
    line = ["sh", "-c", f'{script}; echo "$WORD"', "sh", f"--data={elsewhere}/argument/file"]
    found = ezpz("launch", "--image", "ezpz:cpu", "--", *line, env=env)
    assert found.stdout.split() == ["linked", "argument", "cached", "listed", f"{env['HOME']}!"]
    assert (elsewhere / "hub/new").exists() and found.stderr.count("Binding ") == 1

    asked = ["--bind", f"{elsewhere}/asked:/listed:ro", "--", "sh", "-c"]
    assert ezpz("launch", "--image", "ezpz:cpu", *asked, "cat /listed/file").stdout == "asked\n"
    writing = ["launch", "--image", "ezpz:cpu", *asked, 'touch "$0"', elsewhere / "asked/file"]
    assert "not in the container" in ezpz(*writing, status=1).stderr

    Path("link").symlink_to(elsewhere / "asked")
    plain = ["launch", "--image", "ezpz:cpu", "--no-auto-bind"]
    code = "print(open('link/file').read()); open('data/mine/file')"
    failed = ezpz(*plain, "--bind", "link", "python3", "-c", code, status=1)
    assert "asked" in failed.stdout
    assert failed.stderr.endswith(f"add --bind {elsewhere}/linked\n")
    assert ezpz(*plain[:3], "cat", "file", cwd=elsewhere / "work").stdout == "work\n"


@pytest.mark.heavy
def test_a_node_that_lacks_what_was_found_goes_without(job, on_node):
    mount = "mount -t tmpfs tmpfs /media && mkdir /media/local && echo here >/media/local/file"
    run(*on_node("n1"), "sh", "-c", mount)
    try:
        Path("local").symlink_to("/media/local")
        script = "cat local/file 2>/dev/null || echo absent"
        output = run(*job("slurm"), EZPZ, "launch", "--image", "ezpz:cpu", "sh", "-c", script)
    finally:
        run(*on_node("n1"), "umount", "/media")
    assert sorted(output.stdout.split()) == ["absent", "here"]


@pytest.mark.heavy
@pytest.mark.parametrize("login_node_builds", [True, False])
def test_submit_builds_before_the_job(login_node_builds, on_node, builds_here):
    Path("ezpz.toml").write_text('name = "queued"\nvendor = "cpu"')
    ezpz("lock")
    # The engine's absence on the login node alone is a stand-in.
    code = (
        "import sys, ezpz.cli, ezpz.cli.submit as submit\n"
        f"if not {login_node_builds}: submit.has_container_engine = lambda _: False\n"
        "ezpz.cli.main()"
    )
    line = ["submit", "-N", 2, "-q", "", "--image", ".", "--", "sh", "-c", "touch ran$RANK"]
    output = run(*on_node("n1"), BIN / "python", "-c", code, *line, timeout=600).stdout
    assert output.count("Submitted job") == (1 if login_node_builds else 2)
    assert ("--image queued@sha256:" in output) == login_node_builds
    wait_for(lambda: Path("ran0").exists() and Path("ran1").exists(), 300)


@pytest.mark.heavy
@pytest.mark.timeout(3600)
def test_a_cuda_image_on_python_3_12_with_torchvision_and_an_extension(store, base_flags, shared):
    home = Path(tempfile.mkdtemp(dir=shared))
    os.environ.update(EZPZ_HOME=str(home), EZPZ_STAGE_DIR=str(home / "stage"))
    copy_project("cuda")
    ezpz("init", "--vendor", "cuda")
    with Path("ezpz.toml").open("a") as file:
        file.write('compile = ["./ops"]\nnvcc = true\ncuda_architectures = ["8.0"]\n')
    ezpz("lock")
    print(ezpz("image", "build", *base_flags, timeout=3000).stderr)
    code = """
import json, sys, timm, torch, torchvision, doubling
from torch.utils.cpp_extension import CUDA_HOME
boxes = torchvision.ops.nms(torch.tensor([[0.0, 0, 1, 1]] * 2), torch.tensor([0.1, 0.9]), 0.5)
classes = timm.create_model("resnet18")(torch.zeros(2, 3, 32, 32)).shape[1]
found = [boxes.item(), classes, doubling.twice(torch.ones(1)).item(), doubling.compiled_for()]
print(json.dumps([sys.version[:4], torch.version.cuda, CUDA_HOME, *found]))"""
    launch = ["launch", "--image", ".", "--gpu", "none", "--"]
    python, cuda, *found = json.loads(ezpz(*launch, "python3", "-c", code, timeout=600).stdout)
    assert [python, *found] == ["3.12", "/env/cuda", 1, 1000, 2, f"{cuda} 800"]
    ezpz(*launch, "nvcc", "-c", "ops/kernel.cu", "-o", "kernel.o")
    shutil.rmtree(home)
