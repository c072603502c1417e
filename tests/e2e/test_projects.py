"""A project's own image, on top of the tests' dependency layer."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import EZPZ, ezpz, run
from wheels import make_wheel

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
NATIVE_SETUP = """
import torch
from setuptools import Extension, setup
flags = [f'-DTORCH="{torch.__version__}"']
native = Extension("native", ["n.c"], extra_compile_args=flags)
setup(name="native", version="1", ext_modules=[native])
"""
NATIVE = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", TORCH};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""


@pytest.fixture
def project(second_home, monkeypatch):
    Path("paper/src/mylib").mkdir(parents=True)
    monkeypatch.chdir("paper")
    Path("src/mylib/__init__.py").write_text("WORD = 'first'")


def build(base_flags, *flags, **options):
    return ezpz("image", "build", *base_flags, *flags, timeout=550, **options)


def python(code, image="paper:cpu", **options):
    return ezpz("launch", "--image", image, "python3", "-c", code, **options).stdout.strip()


@pytest.mark.heavy
def test_every_kind_of_package_and_the_live_checkout(project, base_flags, tmp_path):
    make_wheel("wheels", "mine", "0.1", ["torch"], "def main(): print('a script')")
    (repository := tmp_path / "repository").mkdir()
    (repository / "pyproject.toml").write_text('[project]\nname = "gitlib"\nversion = "1"')
    for text in ("WORD = 'pinned'", "WORD = 'later'"):
        (repository / "gitlib.py").write_text(text)
        for command in ("init", "add .", "commit -m next"):
            run(*GIT, "-C", repository, *command.split())
    commit = run("git", "-C", repository, "rev-parse", "HEAD~").stdout.strip()
    Path("native").mkdir()
    Path("native/setup.py").write_text(NATIVE_SETUP)
    Path("native/n.c").write_text(NATIVE)
    (source := tmp_path / "ezpz_test_source-1.0").mkdir()
    (source / "pyproject.toml").write_text('[project]\nname = "ezpz-test-source"\nversion = "1.0"')
    (source / "unbuilt.py").write_text("WORD = 'sdist'")
    shutil.make_archive(tmp_path / "index" / source.name, "gztar", tmp_path, source.name)
    os.environ["PIP_FIND_LINKS"] = str(tmp_path / "index")
    packages = [
        "einops",
        "./wheels/mine-0.1-py3-none-any.whl",
        "cycler==0.11.0",
        "ezpz-test-source",
    ]
    packages.append(f"gitlib @ git+{repository.as_uri()}@{commit}")
    Path("ezpz.toml").write_text(f'vendor = "cpu"\npackages = {packages}\ncompile = ["./native"]')
    ezpz("lock")
    assert (
        "builds this project's" in ezpz("launch", "--image", "paper:cpu", "true", status=1).stderr
    )
    assert "Installing packages" not in build(base_flags).stderr
    assert "is up to date" in build(base_flags).stdout

    code = """
import os, cycler, einops, gitlib, mylib, native, unbuilt
print(cycler.__file__, gitlib.WORD, native.__doc__, unbuilt.WORD, mylib.WORD)
os.system("mine")"""
    assert python(code, cwd="src") == "/env/cycler.py pinned 2.13.0+cpu sdist first\na script"

    # A system package that has moved on since the first build is named.
    lock = Path("ezpz.lock").read_text()
    Path("ezpz.lock").write_text(lock.replace("\n# g++ ", "\n# g++ old-"))
    frozen = build(base_flags, "--freeze", "--tag", "paper:frozen")
    assert "moved on: g++: old-" in frozen.stderr
    Path("src/mylib/__init__.py").write_text("WORD = 'edited'")
    show = "import mylib; print(mylib.WORD)"
    assert (python(show), python(show, "paper:frozen", cwd=tmp_path)) == ("edited", "first")

    plan = ["launch", "--image", "paper:cpu", "--dry-run", "true"]
    assert "is older than" not in ezpz(*plan).stdout
    Path("ezpz.toml").write_text('vendor = "cpu"\npackages = ["tqdm"]')
    assert "is older than ezpz.toml" in ezpz(*plan).stdout


def test_a_wheel_with_the_wrong_hash_stops_the_build(project, base_flags, tmp_path):
    os.environ["PIP_FIND_LINKS"] = str(
        make_wheel(tmp_path / "index", "ezpz_test_helper", "1.0").parent
    )
    Path("ezpz.toml").write_text('vendor = "cpu"\npackages = ["ezpz-test-helper==1.0"]')
    ezpz("lock")
    make_wheel(tmp_path / "index", "ezpz_test_helper", "1.0", code="tampered = True")
    error = build(base_flags, status=1).stderr.splitlines()[-1]
    assert "ezpz-test-helper==1.0 does not have the lock's hash" in error
    assert json.loads(ezpz("image", "list", "--json").stdout) == []


@pytest.mark.heavy
def test_two_builds_at_once_and_a_groups_store(second_home, base_flags, tmp_path):
    line = [EZPZ, "image", "build", "cpu", *base_flags]
    builds = [subprocess.Popen(line, stderr=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in builds] == [0, 0]
    env = {"EZPZ_HOME": tmp_path / "mine", "EZPZ_SHARED_HOMES": second_home}
    assert python("print(1)", "ezpz:cpu", env=env) == "1"
    assert "has no image" in ezpz("image", "rm", "ezpz:cpu", env=env, status=1).stderr


@pytest.mark.heavy
def test_system_packages_and_torch_compile(project, base_flags):
    Path("ezpz.toml").write_text('vendor = "cpu"\nsystem = ["jq"]')
    ezpz("lock")
    assert "Installing packages" not in build(base_flags).stderr
    assert ezpz("launch", "--image", "paper:cpu", "jq", "-n", "1 + 1").stdout == "2\n"
    code = "import torch; print(torch.compile(lambda x: x * 2 + 1)(torch.ones(2)).tolist())"
    assert python(code, timeout=400) == "[3.0, 3.0]"


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_two_uncached_builds_have_one_content_digest(store, base_flags, tmp_path):
    Path("ezpz.toml").write_text('name = "paper"\nvendor = "cpu"\npackages = ["einops"]')
    ezpz("lock")
    found = []
    for name in ("here", "elsewhere"):
        (folder := tmp_path / name / "tmp").mkdir(parents=True)
        for file in ("ezpz.toml", "ezpz.lock"):
            shutil.copy(file, folder.parent)
        options = {"cwd": folder.parent, "env": {"EZPZ_HOME": folder / "home", "TMPDIR": folder}}
        ezpz("image", "build", *base_flags, "--no-cache", timeout=900, **options)
        found.append(json.loads(ezpz("image", "inspect", "paper:cpu", "--json", **options).stdout))
    assert found[0]["sha256"] != found[1]["sha256"]
    assert found[0]["content_digest"] == found[1]["content_digest"] is not None, ezpz(
        "image", "diff", *(one["path"] for one in found), status=None
    ).stdout
    for name in ("here", "elsewhere"):
        shutil.rmtree(tmp_path / name)
