"""The main job under Slurm, under PBS with Hydra, and on one machine."""

import collections
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import xarray as xr
from support import EZPZ, descends_from, ezpz, heavy, is_running, need, run, wait_for

LAUNCH = [EZPZ, "launch", "--image", "ezpz:cpu"]
WHERE = """
import json, os, socket
from mpi4py import MPI
namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("user", "mnt")]
print(json.dumps([socket.gethostname(), os.getpid(), namespaces, MPI.COMM_WORLD.allreduce(1)]))
while not os.path.exists("seen"):
    os.system("sleep 0.1")
"""


@pytest.fixture(params=["slurm", "pbs", "one machine"])
def place(request, image):
    """The words before `ezpz`, and the number of nodes."""
    if request.param == "one machine":
        return [], 1
    return request.getfixturevalue("job")(request.param), 2


@pytest.mark.parametrize(
    ("place", "flags"),
    [
        ("slurm", []),
        heavy("pbs", []),
        heavy("pbs", ["--launcher", "openmpi"]),
        heavy("one machine", []),
    ],
    indirect=["place"],
)
def test_the_classifier_learns_and_leaves_its_results(place, flags, image):
    before, nodes = place
    result = run(*before, EZPZ, "test", "--image", "ezpz:cpu", "-ppn", 2, *flags)
    assert float(re.search(r"PASSED: ([\d.]+)%", result.stdout)[1]) >= 95
    assert f"same weights on all ranks ({2 * nodes})" in result.stdout

    (outdir,) = Path("outputs/ezpz.examples.test").iterdir()
    with xr.open_dataset(outdir / "dataset_dataset.h5") as dataset:
        assert dataset["loss_mean"][-1] < dataset["loss_mean"][0] / 3
        assert (dataset["loss_std"] > 0).all()
    assert (outdir / "plots/mplot/pngs/loss.png").read_bytes().startswith(b"\x89PNG")
    assert image["sha256"] in (outdir / "report.md").read_text()


def uts_namespace(pid):
    """Each node of each test cluster has its own."""
    return Path(f"/proc/{pid}/ns/uts").readlink()


def image_servers(digest, is_ours):
    """Return the pids that serve the image, by node, with the file that each has open."""
    servers = collections.defaultdict(list)
    for process in Path("/proc").glob("[0-9]*"):
        try:
            pid = int(process.name)
            if (process / "comm").read_text().startswith("squashfuse") and is_ours(pid):
                files = {str(link.readlink()) for link in (process / "fd").iterdir()}
                for file in (file for file in files if digest in file):
                    servers[uts_namespace(pid)].append((pid, file))
        except OSError:
            continue
    return servers


def test_each_node_has_one_namespace_and_one_mount_of_its_own_copy(place, image):
    before, nodes = place
    argv = [*before, *LAUNCH, "-ppn", "2", "--", "python3", "-c", WHERE]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as job:
        try:
            ranks = [json.loads(job.stdout.readline()) for _ in range(2 * nodes)]
            if nodes == 1:
                servers = image_servers(image["sha256"], lambda pid: descends_from(pid, job.pid))
            else:
                ours = {uts_namespace(pid) for _, pid, *_ in ranks}
                servers = image_servers(image["sha256"], lambda pid: uts_namespace(pid) in ours)
        finally:
            Path("seen").touch()
    assert job.returncode == 0

    assert all(world == 2 * nodes for *_, world in ranks)
    containers = {(host, *namespaces) for host, _, namespaces, _ in ranks}
    assert len(containers) == len({user for _, user, _ in containers}) == nodes
    assert str(Path("/proc/self/ns/user").readlink()) not in {user for _, user, _ in containers}
    need(os.access("/dev/fuse", os.W_OK), "a writable /dev/fuse, or Apptainer unpacks the image")
    stage_dir = os.environ.get("EZPZ_STAGE_DIR", "/tmp")
    copy = f"{stage_dir}/ezpz-{os.getuid()}/images/{image['sha256']}.sif"
    assert [[file for _, file in node] for node in servers.values()] == [[copy]] * nodes
    wait_for(lambda: not any(is_running(pid) for node in servers.values() for pid, _ in node))


@pytest.mark.heavy
def test_a_model_that_does_not_learn_fails(image):
    result = ezpz("test", "--image", "ezpz:cpu", "--train-iters", 3, status=1)
    assert "FAILED" in result.stderr and "95% is required" in result.stderr
