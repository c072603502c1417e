"""NERSC's real podman-hpc, rootless, on two nodes of the test cluster."""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support import CLUSTER, EZPZ, TRAINEE, need, run, write_program

from ezpz.engines import find_engine

INSTALL = Path(sys.prefix, "podman-hpc")


def provide_mksquashfs(store):
    """It runs inside the image, so NERSC's is static. This one brings its libraries instead."""
    program = find_engine("apptainer").require_squashfs_tool("mksquashfs")
    (tools := store / "overlay/l/.tools").mkdir(parents=True)
    for file in [program, *re.findall(r"/\S+(?= \(0x)", run("ldd", program).stdout)]:
        shutil.copy(file, tools)
    shutil.copy(next(Path("/usr/lib").glob("*/libgcc_s.so.1")), tools)  # It opens this later.
    loader, inside = next(tools.glob("ld-linux*")).name, "/sqout/.tools"
    body = f'exec {inside}/{loader} --library-path {inside} {inside}/mksquashfs "$@"'
    return write_program(store.parent / "mksquashfs", body)


@pytest.fixture
def perlmutter(on_node, shared, podman_settings, monkeypatch):
    """Return the words that run a command as an ordinary user, in a job of two nodes."""
    need((INSTALL / "bin/podman-hpc").exists() and shutil.which("inotifywait"), "podman-hpc")
    monkeypatch.chdir(scratch := Path(tempfile.mkdtemp(dir=shared)))
    conf = Path(podman_settings["CONTAINERS_CONF"]).read_text()
    Path("containers.conf").write_text(f'{conf}[containers]\nnetns = "none"\n')
    env = {
        "PATH": f"{INSTALL}/bin:/usr/bin:/usr/sbin",
        "SLURM_CONF": f"/var/tmp/{CLUSTER}/slurm.conf",
        "NERSC_HOST": "perlmutter",
        "SCRATCH": scratch,
        "STORAGE_DRIVER": "overlay",
        "CONTAINERS_CONF": scratch / "containers.conf",
        "PODMANHPC_MODULES_DIR": shutil.copytree(INSTALL / "etc/podman_hpc", scratch / "etc")
        / "modules.d",
        "EZPZ_HOME": scratch / "home",
        "EZPZ_SHARED_HOMES": os.environ["EZPZ_HOME"],
        "CPU_BIND": "none",
    }
    user = ["setpriv", "--reuid=trainee", "--regid=trainee", "--init-groups", "--reset-env", "env"]
    settings = [f"{name}={value}" for name, value in env.items()]
    run("chown", "-R", f"{TRAINEE}:{TRAINEE}", scratch)
    run(*on_node("n1"), *user, *settings, "podman-hpc", "infohpc")  # It makes the shared store.
    settings.append(f"PODMANHPC_MKSQUASHFS_BIN={provide_mksquashfs(scratch / 'storage')}")
    run("chown", "-R", f"{TRAINEE}:{TRAINEE}", scratch)
    yield [*on_node("n1"), *user, *settings, "salloc", "--quiet", "-N2", "--nodelist=n[1-2]"]
    for node in ("n1", "n2"):  # This ends the process that Podman keeps for a user.
        run(*on_node(node), *user, *settings, "podman-hpc", "system", "migrate", status=None)


def test_a_failed_migration_is_an_error_and_the_next_launch_gets_the_nccl_hook(
    perlmutter, small_image
):
    Path("plugin").mkdir()
    run("gcc", "-shared", "-x", "c", "/dev/null", "-o", "plugin/libnccl-net.so")
    nccl = Path("etc/modules.d/nccl.yaml")
    nccl.write_text(re.sub(r"/global/[^:]+", f"{Path.cwd()}/plugin/*", nccl.read_text()))
    script = "echo $RANK $(hostname) $FI_PROVIDER $NCCL_CROSS_NIC $(ls /opt/udiImage/*/*/lib)"
    # Under `podman exec`, a rank would lose MPI's descriptor.
    script += "; [ -e /proc/self/fd/${PMI_FD:?} ] && ! touch /etc/model.pt"
    line = [EZPZ, "launch", "--gpu", "cuda", "-ppn", 1, "--image", f"{small_image}.sif"]
    line += ["--fabric", "nccl", "sh", "-c", script]

    full = write_program(Path.cwd() / "full", "echo 'Disk quota exceeded' >&2; exit 1")
    failed = run(*perlmutter, "env", f"PODMANHPC_MKSQUASHFS_BIN={full}", *line, status=1)
    assert re.search(r"migrate` failed \(.*Disk quota exceeded", failed.stderr.splitlines()[-1])
    result = run(*perlmutter, *line)
    assert sorted(result.stdout.splitlines()) == [
        f"{rank} n{rank + 1} cxi 1 libnccl-net.so" for rank in range(2)
    ]


@pytest.mark.heavy
@pytest.mark.timeout(1200)
def test_it_trains_and_doctor_knows_it(perlmutter):
    line = [*perlmutter, EZPZ, "test", "--image", "ezpz:cpu", "-ppn", 2]
    first = run(*line, timeout=900)
    assert "same weights on all ranks (4)" in first.stdout
    assert "loaded into podman-hpc" in first.stderr
    again = run(*perlmutter, EZPZ, "launch", "--image", "ezpz:cpu", "true")
    assert "loaded into" not in again.stderr and "Converting" not in again.stderr
    checks = json.loads(run(*perlmutter, EZPZ, "doctor", "--json", status=None).stdout)
    (engine,) = (check for check in checks if check["name"] == "engine")
    assert engine["status"] == "ok" and "Podman-HPC Version: 1.2.2" in engine["message"]
