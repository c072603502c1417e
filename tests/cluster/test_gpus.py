import os

import pytest
from stand_in_driver import install_driver

from ezpz.cluster.allocation import Allocation, resolve_node_gpus
from ezpz.cluster.cuda_driver import detect_gpus_with_driver
from ezpz.cluster.gpus import (
    NodeGpus,
    detect_gpus,
    parse_torch_architectures,
    supports_gpu_architecture,
)
from ezpz.cluster.sites import choose_site
from ezpz.images.recipe import load_recipe, torch_by_toolkit, torch_cuda_builds
from ezpz.images.toolkits import match_torch_to_site


@pytest.mark.parametrize(
    ("built", "runs_on", "fails_on"),
    [
        ("sm_80", "sm_80 sm_86 sm_89", "sm_75 sm_90"),
        ("sm_86", "sm_89", "sm_80"),
        ("sm_100 sm_120", "sm_100 sm_103 sm_121", "sm_90 sm_110"),
        ("compute_90", "sm_90 sm_100 sm_120", "sm_89"),
        ("sm_90a compute_90a sm_100a", "sm_90 sm_100", "sm_103 sm_120"),
        ("compute_100f", "sm_103", "sm_120"),
        ("gfx90a:xnack- gfx942", "gfx90a gfx942", "gfx908 gfx950"),
        ("gfx10-3-generic", "gfx1030 gfx1036", "gfx1010 gfx1100"),
    ],
)
def test_which_gpus_a_torchs_code_runs_on(built, runs_on, fails_on):
    gpus = f"{runs_on} {fails_on}".split()
    assert [gpu for gpu in gpus if supports_gpu_architecture(built.split(), gpu)] == runs_on.split()


def test_the_list_is_found_among_warnings():
    assert parse_torch_architectures("No NumPy\narchitectures: sm_75 sm_80\nbye") == [
        "sm_75",
        "sm_80",
    ]
    assert (
        parse_torch_architectures("architectures: \nbye")
        == parse_torch_architectures("Traceback")
        == []
    )


def test_amds_generation_is_read_from_the_kernel_unless_it_is_overridden(tmp_path):
    for number, (gpu_id, version) in enumerate([(0, 0), (7, 90010), (8, 110501)]):
        (node := tmp_path / f"sys/class/kfd/kfd/topology/nodes/{number}").mkdir(parents=True)
        (node / "gpu_id").write_text(f"{gpu_id}\n")
        (node / "properties").write_text(f"simd_count 1\ngfx_target_version {version}\n")
    assert detect_gpus({}, tmp_path).architectures == ("gfx90a", "gfx1151")
    assert detect_gpus({"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, tmp_path) == NodeGpus("rocm", 2)


def test_the_gpus_of_other_jobs_do_not_count(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    for number in range(4):
        (tmp_path / f"dev/nvidia{number}").touch()
    monkeypatch.setattr(os, "access", lambda file, _: file.name == "nvidia2")  # As a cgroup does.
    assert detect_gpus({}, tmp_path).count == 1


@pytest.mark.parametrize(
    ("site", "seen", "env", "expected"),
    [
        ("perlmutter", None, {}, NodeGpus("cuda", 4)),
        ("perlmutter", NodeGpus(), {}, NodeGpus()),  # Its CPU nodes.
        ("none", NodeGpus("cuda", 2), {"NGPU_PER_HOST": "0"}, NodeGpus("cuda", 2)),
        ("none", NodeGpus("cuda", 2), {"NGPU_PER_HOST": "8"}, NodeGpus("cuda", 8)),
    ],
)
def test_what_nodes_show_against_the_site_and_the_user(site, seen, env, expected):
    job = Allocation({}, site=choose_site(site, "", {}))
    assert resolve_node_gpus(env, job, seen, None) == expected


@pytest.mark.parametrize(
    ("site", "driver", "architectures", "torch"),
    [
        ("none", "570.86", "sm_100", "2.13.0+cu129"),
        ("none", "580.65", "sm_70", "2.13.0+cu126"),
        ("none", "580.65", "sm_100", None),
        ("none", "570.86", "sm_90", "2.13.0+cu126"),
        ("none", "580.65", "sm_70 sm_90", "2.13.0+cu126"),
        ("none", "580.65", "sm_35 sm_90", None),
        ("polaris", "580.65", "sm_80", "2.13.0+cu126"),
        ("polaris", "580.65", "sm_100", "2.13.0+cu129"),
    ],
)
def test_the_generation_chooses_the_torch_too(site, driver, architectures, torch):
    gpus = NodeGpus("cuda", 4, driver=driver, architectures=tuple(architectures.split()))
    match = match_torch_to_site("cuda", choose_site(site, "", {}), gpus)
    assert (match and match.torch) == torch


def test_the_builds_architectures_are_those_that_torch_lists():
    import torch

    listed = torch.cuda.PYTORCH_RELEASES_CODE_CC
    for build in torch_cuda_builds():
        recipe = load_recipe("cuda", build.torch)
        digits = recipe.torch_index.rpartition("/cu")[2]
        assert int(digits[:2]) == build.cuda
        own = listed[f"{digits[:2]}.{digits[2:]}"]["x86_64"]
        assert set(build.architectures) == {f"sm_{number}" for number in own}
    assert torch_cuda_builds()[0].torch == load_recipe("cuda").torch
    assert {*torch_by_toolkit("cuda").values()} <= {build.torch for build in torch_cuda_builds()}


@pytest.mark.slow
def test_the_stand_in_driver_tells_its_count_and_generation(monkeypatch):
    monkeypatch.setattr("ezpz.cluster.cuda_driver.detect_gpus", lambda *_, **__: NodeGpus())
    install_driver(count=4, capability="10.3", cuda="12.8")
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "1,3,7"}
    assert detect_gpus_with_driver(env) == NodeGpus(
        "cuda", 2, True, cuda="12.8", architectures=("sm_103",)
    )
    assert (
        detect_gpus_with_driver(env, "rocm")
        == detect_gpus_with_driver({**env, "STAND_IN_GPU_COUNT": "0"})
        == NodeGpus()
    )

    # Device files, behind which the driver finds nothing.
    monkeypatch.setattr(
        "ezpz.cluster.cuda_driver.detect_gpus", lambda *_, **__: NodeGpus("cuda", 4)
    )
    assert (
        detect_gpus_with_driver({**env, "STAND_IN_GPU_COUNT": "0"}).error
        == "cuInit gives error 100"
    )
    # A mismatched library may be the host's alone.
    assert detect_gpus_with_driver(
        {**env, "RANK": "0", "STAND_IN_GPU_BROKEN_RANK": "0"}
    ) == NodeGpus("cuda", 4)
