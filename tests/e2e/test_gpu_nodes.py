"""Jobs for GPUs on the test cluster, whose nodes get the stand-in GPU's driver."""

import os
from pathlib import Path

import pytest
from stand_in_driver import install_driver, show_gpus
from support import EZPZ, heavy, run

from ezpz.sif import METADATA_FORMAT, squashfs_offset, write_sif

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
SAY = ["sh", "-c", "echo $(hostname) ${CUDA_VISIBLE_DEVICES-unset}"]


@pytest.fixture
def cuda_image(on_node, small_image):
    """Return a few programs, labelled as ezpz's CUDA image."""

    def cuda_image(**metadata):
        source, image = Path(f"{small_image}.sif"), Path("cuda.sif").absolute()
        Path("squashfs").write_bytes(source.read_bytes()[squashfs_offset(source) :])
        label = {"format": METADATA_FORMAT, "vendor": "cuda", "cuda": "13.0", **metadata}
        write_sif(image, Path("squashfs"), label)
        return ["--image", image, "--fabric", "tcp"]

    show_gpus()
    os.environ["EZPZ_HOME"] = str(Path("home").absolute())
    return cuda_image


@pytest.fixture
def from_login(on_node):
    job = "salloc --quiet -N2 --nodelist=n[1-2] --ntasks-per-node=1 --gpus-per-node=4 -c32"
    return [*on_node("login"), *job.split(), EZPZ, "launch"]


def test_a_cuda_image_from_a_login_node_gets_the_nodes_gpus(on_node, cuda_image):
    install_driver(count=2, hosts="n1,n2")
    Path("hosts").write_text("n1\nn2\n")
    line = [*on_node("login"), EZPZ, "launch", "--hostfile", "hosts", "--launcher", "openmpi"]
    result = run(*line, *cuda_image(architectures=CUDA_13), *SAY, env={"EZPZ_LOG_LEVEL": "debug"})
    assert sorted(result.stdout.splitlines()) == ["n1 unset"] * 2 + ["n2 unset"] * 2
    assert " --nv " in result.stderr


def test_the_usual_job_and_then_one_whose_second_node_has_no_driver(from_login, cuda_image):
    install_driver(count=4, hosts="n1,n2")
    line = [*from_login, *cuda_image(), *SAY]  # As earlier releases built it, with no list.
    assert sorted(run(*line).stdout.splitlines()) == ["n1 0,1,2,3"] * 4 + ["n2 0,1,2,3"] * 4
    result = run(*line, env={"STAND_IN_GPU_HOSTS": "n1"}, status=1)
    assert result.stdout == "" and "error: n2: there is no NVIDIA GPU" in result.stderr


def test_an_image_that_lacks_the_generation_starts_no_rank(from_login, cuda_image):
    install_driver(count=4, capability="7.0")
    result = run(*from_login, *cuda_image(architectures=CUDA_13), *SAY, status=1)
    assert result.stdout == "" and "no code for these GPUs (sm_70)" in result.stderr
    assert "such as 2.13.0+cu126" in result.stderr


def test_an_image_without_a_list_is_judged_by_its_own_torch(from_login, cuda_image):
    install_driver(count=4, capability="10.0")
    Path("python3").write_text('#!/bin/sh\n[ "$1" = -c ] && echo architectures: sm_80 sm_90\n')
    Path("python3").chmod(0o755)
    result = run(*from_login, *cuda_image(), "./python3", "train.py", status=1)
    assert "no code for these GPUs (sm_100), only for sm_80 sm_90" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--image", "ezpz:cpu"]])
def test_gres_without_a_driver_give_ranks_on_the_cpu_if_no_vendor_is_known(from_login, flags):
    show_gpus()
    assert sorted(run(*from_login, *flags, "hostname").stdout.split()) == ["n1"] * 4 + ["n2"] * 4


@pytest.mark.parametrize("dialect", ["hydra", heavy("openmpi")])
def test_each_node_keeps_the_mask_of_pbss_cgroups_hook(job, on_node, dialect):
    """In place of the hook, the test writes its files, into each node's own /tmp."""
    show_gpus()
    for node in ("n1", "n2"):
        mask = f"CUDA_VISIBLE_DEVICES=GPU-{node}-a,GPU-{node}-b"
        script = f"mkdir -p /tmp/aux; echo {mask} >/tmp/aux/1.x.env; printf 'n1\\nn2' >/tmp/aux/1.x"
        run(*on_node(node), "sh", "-c", script)
    first = ["PBS_NODEFILE=/tmp/aux/1.x", "CUDA_VISIBLE_DEVICES=GPU-n1-a,GPU-n1-b"]
    line = [*job("pbs"), *first, "NGPU_PER_HOST=2", EZPZ, "launch", "--gpu", "cuda"]
    line += ["--launcher", dialect, "-nh", 2]
    whole = set(run(*line, *SAY).stdout.splitlines())
    assert whole == {"n1 GPU-n1-a,GPU-n1-b", "n2 GPU-n2-a,GPU-n2-b"}
    claimed = run(*line, "--claim", "-ppn", 1, *SAY).stdout.splitlines()
    assert sorted(claimed) == ["n1 GPU-n1-a", "n2 GPU-n2-a"]
