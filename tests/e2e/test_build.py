import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support import BIN, EZPZ, ROOT, ezpz, heavy, need, refusal, run
from wheels import make_wheel


def test_inspect_and_list(image):
    with Path(image["path"]).open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == image["sha256"]
    assert image["vendor"] == "cpu"
    assert json.loads(ezpz("image", "list", "--json").stdout) == [image]
    facts = json.loads(ezpz("image", "inspect", "ezpz:cpu", "--json").stdout)
    assert facts.items() >= image.items() and "g++" in facts["system_packages"]
    assert facts["python_packages"]["torch"] == image["torch"]


def test_building_again_changes_nothing(image, base_flags):
    assert "is up to date" in ezpz("image", "build", "cpu", *base_flags).stdout


def test_nothing_of_the_hosts_settings_is_in_the_image(image):
    script = """
        cat /.singularity.d/env/* /.singularity.d/labels.json /venv/pyvenv.cfg /etc/hostname
        cat /etc/environment /etc/apt/apt.conf /etc/apt/apt.conf.d/*
        find / -xdev -name pip.conf -o -name uv.toml -o -name direct_url.json -o -name .netrc
        find /usr/local/share/ca-certificates /mnt /opt -type f; true"""
    apptainer = json.loads(
        ezpz("launch", "--image", "ezpz:cpu", "--dry-run", "--json", "true").stdout
    )
    *enter, _ = apptainer["container_argv"]
    Path(os.environ["EZPZ_STAGE_DIR"]).mkdir(exist_ok=True)  # It is bound; a launch would make it.
    env = {"PATH": f"{os.environ['PATH']}:{Path(enter[0]).resolve().parent}"}
    found = run(*enter, "--containall", image["path"], "sh", "-c", script, env=env).stdout
    assert "/venv/bin" in found
    for trace in (
        "pip.conf",
        "direct_url",
        ".netrc",
        ".crt",
        "/mnt/",
        "/opt/",
        "proxy",
        "PIP_",
        "ezpz-0",
    ):
        assert trace not in found
    assert socket.gethostname() not in found.split()


def build_with_a_dead_index(port, *arguments):
    """Run a build whose pip.conf names an index that does not answer, and return its log."""
    conf = Path("pip.conf").absolute()
    url = f"http://127.0.0.1:{port}/simple"
    conf.write_text(f"[global]\nindex-url = {url}\nretries = 0\n")
    env = {"PIP_CONFIG_FILE": conf, "PIP_NO_INDEX": "", "PIP_FIND_LINKS": conf.parent}
    env["PIP_DEFAULT_TIMEOUT"] = 1
    return ezpz("image", "build", "-v", *arguments, env=env, status=1).stderr


def test_the_hosts_pip_settings_decide_where_packages_come_from(second_home, base_flags):
    index = make_wheel("index", "ezpz_test_helper", "1.0").parent.absolute()
    Path("ezpz.toml").write_text('vendor = "cpu"\npackages = ["ezpz-test-helper==1.0"]')
    ezpz("lock", env={"PIP_FIND_LINKS": index})
    with socket.create_server(("127.0.0.1", 0)) as server:
        log = build_with_a_dead_index(server.getsockname()[1], *base_flags)
        server.settimeout(1)
        with server.accept()[0] as connection:
            assert connection.recv(100).startswith(b"GET /simple/ezpz-test-helper/")
    assert "Downloading the project's packages failed" in log.splitlines()[-1]


@pytest.mark.heavy
def test_the_hosts_pip_settings_decide_where_torch_comes_from(image, second_home):
    log = build_with_a_dead_index(9, "cpu", "--base", image["path"])
    assert "127.0.0.1:9" in log
    assert "Downloading packages failed" in log.splitlines()[-1]


@pytest.mark.parametrize("number", [heavy(signal.SIGINT), signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_build_leaves_the_store_as_it_was(
    image, base_flags, store, tmp_path, number
):
    def contents():
        # A layer's time says only when it was last used.
        files = {file: file.stat() for file in store.home.rglob("*")}
        return {
            f: s.st_size if f.suffix == ".squashfs" else s.st_mtime_ns for f, s in files.items()
        }

    before = contents()
    argv = [EZPZ, "image", "build", "cpu", "--tag", "other:1", *base_flags]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as build:
        assert any(line.startswith("Testing the image") for line in build.stderr)
        build.send_signal(number)
        assert "Traceback" not in build.stderr.read()
    assert build.returncode != 0 and contents() == before
    assert bool(list(tmp_path.rglob("*.sif"))) == (number == signal.SIGKILL)
    shutil.rmtree(tmp_path / f"ezpz-{os.getuid()}")


@pytest.mark.heavy
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_ezpz_builds_the_image_and_runs_the_main_job(second_home, base_flags, source):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "outputs", "logs", "dist")
    copy = Path(shutil.copytree(ROOT, "copy", ignore=ignored)).absolute()
    if source == "wheel":
        run(BIN / "pip", "wheel", "-q", "--no-deps", copy)
        (requirement,) = Path().glob("ezpz-*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in ("init", "add .", "commit -m copy"):
            run(*git, *command.split())
        requirement = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(BIN / "pip", "--python", "venv/bin/python", "install", "-q", requirement)
    shutil.rmtree(copy)

    assert (
        "No module named 'torch'" in run("venv/bin/python", "-c", "import torch", status=1).stderr
    )
    assert "--image ezpz:cpu" in run("venv/bin/ezpz", "test", status=1).stderr
    env = {"PATH": f"{os.environ['PATH']}:{BIN}"}  # For Apptainer.
    assert "built" in run("venv/bin/ezpz", "image", "build", "cpu", *base_flags, env=env).stdout
    assert "PASSED" in run("venv/bin/ezpz", "test", "--image", "ezpz:cpu", "-np", 2, env=env).stdout


def test_debootstrap_without_a_subuid_range_suggests_another_base(store):
    need(os.getuid() == 0, "root, to become a user who has no subuid range")
    code = """
import os, pathlib, pwd, types, ezpz.images.bases as bases
os.environ["LOGNAME"] = "nobody"
os.setuid(65534)
base = bases.parse_base_image("debootstrap", None)
base.fetch(types.SimpleNamespace(folder=pathlib.Path()), "")"""
    error = run(sys.executable, "-c", code, status=1).stderr.splitlines()[-1]
    assert "needs root or a subuid range" in error and "another base" in error


def test_a_build_that_cannot_fit_is_refused_at_once(store, base_flags):
    need(os.getuid() == 0, "root, to mount")
    Path("small").mkdir()
    script = 'mount -t tmpfs -o size=1m tmpfs small && TMPDIR=$PWD/small exec "$@"'
    line = [EZPZ, "image", "build", "cuda", *base_flags]
    (error,) = run(
        "unshare", "--mount", "sh", "-c", script, "sh", *line, status=1
    ).stderr.splitlines()
    assert "needs 20.0 GB" in error and "TMPDIR" in error


def test_bases_that_cannot_work(store, tmp_path):
    assert "is not a file" in refusal("image", "build", "cpu", "--base", "lost.tar")
    with tarfile.open("notes.tar", "w") as archive:
        archive.add(ROOT / "README.md", "README.md")
    assert "has no /etc" in ezpz("image", "build", "cpu", "--base", "notes.tar", status=1).stderr
    assert not (tmp_path / "ezpz-home").exists()
