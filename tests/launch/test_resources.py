"""What a launch plans for GPUs. The nodes' answers are given; tests/e2e/test_gpu_nodes.py asks."""

import os
import re
import socket
from pathlib import Path

import pytest
from plans import APPTAINER, TRAIN, plan, slurm
from stand_in_driver import show_gpus
from support import write_program

from ezpz.cluster.gpus import NodeGpus
from ezpz.cluster.launchers import OpenMpiLauncher
from ezpz.common.errors import EzpzError
from ezpz.control.node_survey import _in_common
from ezpz.engines import site_tools
from ezpz.launch import prepare, resources
from ezpz.launch.request import RankCounts
from ezpz.launch.resources import GpuPlan, explain_image_gpu_mismatch, explain_missing_gpus
from ezpz.store import SifImage

FOUR = NodeGpus("cuda", 4, driver="580.65", architectures=("sm_90",))
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def image_for(vendor, **metadata):
    return SifImage(f"ezpz:{vendor}", Path("/abc.sif"), "abc", 1, {"vendor": vendor, **metadata})


@pytest.fixture
def from_login(monkeypatch):
    """Plan a job of two nodes, which report `gpus`, on a login node with an AMD GPU."""

    def find_image(name, vendor, *_):
        name = f"ezpz:{vendor or 'cpu'}" if name == "ezpz" else name
        return image_for(name.partition(":")[2] or None)

    show_gpus()
    for name in ("srun", "scontrol"):  # A Slurm that says nothing of GPUs.
        write_program(Path("bin", name), "")
    os.environ.update(slurm("a[1-2]"), PATH=f"{Path('bin').absolute()}:{os.environ['PATH']}")
    for module in ("ezpz.cluster.allocation", "ezpz.launch.resources"):
        monkeypatch.setattr(f"{module}.detect_gpus", lambda *_, **__: NodeGpus("rocm", 1))
    monkeypatch.setattr(prepare, "find_image", find_image)
    monkeypatch.setattr(prepare, "find_site_engine", lambda *_: APPTAINER)

    def from_login(gpus, **request):
        monkeypatch.setattr(
            resources, "query_node_gpus", gpus if callable(gpus) else lambda *_: gpus
        )
        return prepare.prepare_launch(TRAIN._replace(auto_bind=False, **request)).plan()

    return from_login


@pytest.mark.parametrize("image", ["ezpz:cuda", "ezpz", "theirs.sif"])
def test_the_nodes_decide_and_the_login_node_does_not(from_login, image):
    result = from_login(FOUR, image=image)
    assert (result.layout.per_node, result.gpus.vendor, result.notes) == (4, "cuda", [])
    assert "--nv" in result.container.argv


def test_a_gpu_image_with_no_gpu_anywhere_is_refused(from_login):
    with pytest.raises(EzpzError, match=r"NVIDIA GPUs, and there is none on a\[1-2\].*--gpu none"):
        from_login(NodeGpus(), image="ezpz:cuda")
    with pytest.raises(EzpzError, match="CUDA_VISIBLE_DEVICES hides them"):
        from_login(NodeGpus("cuda", 0, masked=True), gpu="cuda")
    assert from_login(NodeGpus(), image="ezpz").container.image.vendor == "cpu"
    assert from_login(NodeGpus()).gpus is None


@pytest.mark.parametrize("image", ["ezpz", "theirs.sif"])
def test_nodes_that_do_not_answer_are_not_taken_for_cpu_nodes(from_login, image):
    with pytest.raises(EzpzError, match="did not say which GPUs"):
        from_login(None, image=image)


@pytest.mark.parametrize("wish", [{"image": "ezpz:cpu"}, {"image": "ezpz:cuda", "gpu": "none"}])
def test_a_job_on_the_cpu_asks_no_node(from_login, wish):
    result = from_login(lambda *_: pytest.fail("it asked"), **wish)
    assert result.gpus is None and "--nv" not in result.container.argv


def test_a_dry_run_asks_no_node_and_says_what_it_assumes(from_login):
    wish = {"image": "ezpz:cuda", "may_query_nodes": False, "counts": RankCounts(per_node=4)}
    result = from_login(lambda *_: pytest.fail("it asked"), **wish)
    assert "--nv" in result.container.argv and "assumes one for each rank" in result.notes[0]


@pytest.mark.parametrize("wish", [{"image": "ezpz:cuda"}, {"site": "perlmutter"}])
def test_a_first_node_that_has_lost_its_gpus_does_not_speak_for_all(from_login, monkeypatch, wish):
    os.environ.update(slurm(f"{socket.gethostname()},a2"))
    for name in ("allocation.detect_gpus", "cuda_driver.probe_gpus"):
        monkeypatch.setattr(f"ezpz.cluster.{name}", lambda *_, **__: NodeGpus())
    monkeypatch.setattr(resources, "detect_gpus", lambda *_, **__: NodeGpus())
    assert from_login(FOUR, fabric="tcp", **wish).gpus.needed == 4


def test_a_node_without_gpus_does_not_change_the_plan_for_the_others():
    older = NodeGpus("cuda", 2, architectures=("sm_70",))
    common = _in_common([NodeGpus(), FOUR, older])
    assert (common.vendor, common.count, common.architectures) == ("cuda", 2, ("sm_70", "sm_90"))


@pytest.mark.parametrize(
    ("planned", "found", "why"),
    [
        (("cuda", 4), FOUR, None),
        (("cuda", 4), NodeGpus(), "there is no NVIDIA GPU"),
        (("cuda", 4), NodeGpus("cuda", 3), "only 3 of 4"),
        (("cuda", 4), NodeGpus("cuda", 4, error="cuInit gives error 802"), "error 802"),
        (("cuda", 4), NodeGpus("cuda", 1, masked=True), None),
        (("xpu", 12), NodeGpus("xpu", 0, masked=True), "ZE_AFFINITY_MASK hides"),
        (("cuda", 0), NodeGpus(), None),
    ],
)
def test_a_nodes_report_against_the_plan(planned, found, why):
    said = explain_missing_gpus(GpuPlan(*planned, {}, ()), found)
    assert why in said if why else said is None


@pytest.mark.parametrize(
    ("cuda", "driver", "architectures", "why"),
    [
        ("13.0", "580.65", "sm_70", r"no code for these GPUs \(sm_70\).*such as 2.13.0\+cu126$"),
        ("13.0", "570.86", "sm_100", r"needs driver 580 .*such as 2.13.0\+cu129$"),
        ("12.6", "570.86", "sm_100", r"no code .*\(sm_100\).*such as 2.13.0\+cu129$"),
        ("13.0", "580.65", "sm_35", r"\(sm_35\).*another torch$"),
        ("13.0", "580.65", "sm_61 sm_103", None),
        ("13.0", "580.65", "", None),
    ],
)
def test_an_image_against_the_gpus_generation(cuda, driver, architectures, why):
    gpus = NodeGpus("cuda", 4, driver=driver, architectures=tuple(architectures.split()))
    built_for = CUDA_13 if cuda == "13.0" else CUDA_13[:4]
    said = explain_image_gpu_mismatch(image_for("cuda", cuda=cuda), built_for, gpus)
    assert re.search(why, said) if why else said is None


def test_the_launcher_carries_only_the_masks_that_were_exported():
    masks = {"CUDA_VISIBLE_DEVICES": "GPU-a", "ZE_AFFINITY_MASK": "0"}
    more = {"gpus": FOUR, "variables": masks, "launcher": OpenMpiLauncher("mpiexec")}
    result = plan(["a", "b"], TRAIN._replace(exports={"ZE_AFFINITY_MASK": "1"}), **more)
    assert result.argv[:4] == ["env", "-u", "CUDA_VISIBLE_DEVICES", "mpiexec"]
    assert "CUDA_VISIBLE_DEVICES" not in [*result.argv[4:], *result.env]
    assert result.gpus.masks == {"CUDA_VISIBLE_DEVICES": "GPU-a"}


def test_gpu_none_hides_every_vendors():
    env = plan(slurm("a"), TRAIN._replace(gpu="none")).env
    assert (env["CUDA_VISIBLE_DEVICES"], env["HIP_VISIBLE_DEVICES"]) == ("", "-1")
    assert (env["ZE_AFFINITY_MASK"], env["ONEAPI_DEVICE_SELECTOR"]) == ("", "!*:gpu")


@pytest.mark.parametrize(
    ("job", "has_scheduler", "asked", "vendor", "torch"),
    [
        ({}, False, [socket.gethostname()], "cuda", "2.13.0+cu126"),
        ({}, True, [], "cpu", None),
        (slurm("a[1-2]"), True, ["a1", "a2"], "cuda", "2.13.0+cu126"),
    ],
)
def test_a_build_goes_by_the_machines_that_will_run_it(
    monkeypatch, job, has_scheduler, asked, vendor, torch
):
    hosts = set()

    def ask_nodes(allocation, _):
        hosts.update(allocation.hosts)
        return NodeGpus("cuda", 1, driver="580.65", architectures=("sm_70",))

    os.environ.update(job)
    monkeypatch.setattr(site_tools, "query_node_gpus", ask_nodes)
    monkeypatch.setattr(site_tools, "installed_scheduler", lambda: has_scheduler)
    assert (site_tools.default_gpu_vendor(), site_tools.torch_version_for_site("cuda")) == (
        vendor,
        torch,
    )
    assert sorted(hosts) == asked
