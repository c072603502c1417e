"""SingularityCE, Podman and Docker, as an ordinary user runs them."""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from support import (
    EZPZ,
    ROOT,
    TRAINEE,
    ezpz,
    need,
    refusal,
    run,
    running,
    started,
    wait_for,
    written,
)

SINGULARITY = Path(sys.prefix, "singularityce/bin")
AS_TRAINEE = {"TESTCLUSTER_SHARE": f"{ROOT}:{sys.base_prefix}"}


@pytest.mark.parametrize(
    ("name", "subuids"),
    [("podman", ""), ("podman", f"{TRAINEE}:300000:65536"), ("singularity", "")],
)
def test_a_rootless_engine(small_image, shared, monkeypatch, name, subuids):
    os.environ["PATH"] = f"{SINGULARITY}:{os.environ['PATH']}:/usr/sbin"
    need(os.getuid() == 0 and shutil.which("podman") and SINGULARITY.exists(), "root and engines")
    monkeypatch.chdir(folder := tempfile.mkdtemp(prefix='lr=1,"at" 12:00', dir=shared))
    os.chown(folder, TRAINEE, TRAINEE)
    rank = "(setsid sleep 6013 &); ls -l /proc/self/ns/user >made$RANK; exec sleep 6013"
    script = """
        export XDG_RUNTIME_DIR=$HOME EZPZ_HOME=$HOME/store SINGULARITY_TMPDIR=$HOME
        trap 'podman system migrate' EXIT # Ends the process that Podman keeps for a user.
        "$@" & echo $! >pid
        wait
        while podman ps --all --quiet | grep . || ls -d $HOME/rootfs-*; do sleep 0.1; done"""
    line = [EZPZ, "launch", "--engine", name, "--image", f"{small_image}.sif", "-np", 2]
    env = {**AS_TRAINEE, "TESTCLUSTER_SUBUIDS": subuids}
    user = [ROOT / "ci/testcluster", "as-user", "sh", "-c", script, "sh"]
    with started(*user, *line, "sh", "-c", rank, env=env) as job:
        namespaces = {text.split()[-1] for text in written("made0", "made1")}
        assert len(namespaces) == 1 and Path("made0").stat().st_uid == TRAINEE
        wait_for(lambda: len(running("sleep", "6013")) == 4)
        os.kill(int(*written("pid")), signal.SIGKILL)
        wait_for(lambda: not running("sleep", "6013"), 15)
        assert job.wait(30) == 0
    assert ("unpacked the image" in Path("output").read_text()) == (name == "singularity")


def test_rootless_docker(small_image, shared, monkeypatch):
    need(os.getuid() == 0 and shutil.which("rootlesskit"), "root, Docker and rootlesskit")
    monkeypatch.chdir(folder := tempfile.mkdtemp(dir=shared))
    os.chown(folder, TRAINEE, TRAINEE)
    # A network of its own, as slirp4netns would give it, but with no way out.
    Path("daemon.sh").write_text("""
        rm -f /run/docker /run/containerd; ip link set lo up
        exec dockerd --rootless --host=$DOCKER_HOST --iptables=false --bridge=none""")
    script = """
        export XDG_RUNTIME_DIR=$HOME DOCKER_HOST=unix://$HOME/docker.sock EZPZ_HOME=$HOME/store
        export PATH=/usr/bin:/usr/sbin:$PATH
        rootlesskit --copy-up=/etc --copy-up=/run --propagation=rslave unshare --net sh daemon.sh &
        trap "kill $!; wait" EXIT
        until docker ps >/dev/null 2>&1; do kill -0 $! || exit; sleep 0.2; done
        echo outside >/dev/shm/data; "$@" """
    line = [EZPZ, "launch", "--engine", "docker", "--image", f"{small_image}.sif", "-np", 2]
    env = {**AS_TRAINEE, "TESTCLUSTER_SUBUIDS": "trainee:300000:65536"}
    user = [ROOT / "ci/testcluster", "as-user", "sh", "-c", script, "sh"]
    rank = "cat /dev/shm/data >made$RANK; id -un >name; ! touch /etc/model.pt"
    run(*user, *line, "sh", "-c", rank, env=env)
    assert written("name") == ["trainee"]
    assert written("made0", "made1") == ["outside"] * 2 and Path("made0").stat().st_uid == TRAINEE


def test_an_engine_that_cannot_read_zstd(image, small_image):
    """SingularityCE 3.9 refuses it as Apptainer 1.3 does."""
    assert image["compression"] == "zstd"
    os.environ["PATH"] = f"{SINGULARITY}:{os.environ['PATH']}"
    need(SINGULARITY.exists(), "the SingularityCE that ci/setup installs")
    result = ezpz("launch", "--engine", "singularity", "--image", "ezpz:cpu", "true", status=1)
    assert result.stderr.endswith("build the image with --compression gzip\n")
    build = ["image", "build", "cpu", "--engine", "singularity", "--base", f"{small_image}.tar"]
    assert "cannot read zstd" in refusal(*build, "--compression", "zstd")
    # This base has no package manager, so the build gets no further.
    assert "so the image gets gzip" in ezpz(*build, status=1).stderr
