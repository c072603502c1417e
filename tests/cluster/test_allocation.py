import socket

import pytest

from ezpz.cluster.allocation import discover_allocation
from ezpz.cluster.gpus import NodeGpus, detect_gpus
from ezpz.common.errors import EzpzError

SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]"}


def hostfile(tmp_path, text, name="hosts"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_no_job_means_this_machine():
    allocation = discover_allocation({})
    assert allocation.hosts == (socket.gethostname(),) and allocation.is_standalone_machine
    assert discover_allocation({**SLURM, "EZPZ_SCHEDULER": "none"}).is_standalone_machine


def test_slurms_task_counts_matter_only_if_tasks_were_asked_for():
    env = {**SLURM, "SLURM_TASKS_PER_NODE": "4(x2),2"}
    assert discover_allocation(env).slots == {"n1": 1, "n2": 1, "n3": 1}
    assert discover_allocation({**env, "SLURM_NTASKS": "10"}).slots == {"n1": 4, "n2": 4, "n3": 2}


def test_the_flag_beats_the_variable_which_beats_the_job(tmp_path):
    env = {"PBS_JOBID": "1.x", "PBS_NODEFILE": str(hostfile(tmp_path, "a\nb\n", "job"))}
    assert (discover_allocation(env).scheduler, discover_allocation(env).hosts) == (
        "pbs",
        ("a", "b"),
    )
    env["HOSTFILE"] = str(hostfile(tmp_path, "b\n", "variable"))
    assert discover_allocation(env).hosts == ("b",)
    assert discover_allocation(env, hostfile(tmp_path, "a\n")).hosts == ("a",)


def test_a_hostfile_in_a_slurm_job_picks_from_its_nodes(tmp_path):
    assert discover_allocation(SLURM, hostfile(tmp_path, "n3\nn1.example\n")).hosts == ("n1", "n3")
    with pytest.raises(EzpzError, match=r"names n9, but this job has n\[1-3\]"):
        discover_allocation(SLURM, hostfile(tmp_path, "n1\nn9\n"))


@pytest.mark.parametrize(
    ("host", "env", "site", "gpus"),
    [
        ("x4117c4s5b0n0", {}, "Aurora", NodeGpus("xpu", 12)),
        ("x1921c0s0b0n0", {}, "SunSpot", NodeGpus("xpu", 12)),
        ("x3005c0s1b0n0", {}, "Polaris", NodeGpus("cuda", 4)),
        ("frontier00144", {}, "Frontier", NodeGpus("rocm", 8)),
        ("nid001", {"NERSC_HOST": "perlmutter"}, "Perlmutter", NodeGpus("cuda", 4)),
        ("n1", {**SLURM, "SLURM_GPUS_PER_NODE": "a100:2"}, None, NodeGpus(None, 2)),
    ],
)
def test_sites(tmp_path, host, env, site, gpus):
    allocation = discover_allocation(env, hostfile(tmp_path, host))
    assert (allocation.site and allocation.site.name, allocation.gpus) == (site, gpus)


def stand_in_kernel(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(("mask", "count"), [(None, 3), ("0,2", 2), ("", 0), ("1,-1,2", 1)])
def test_nvidia_gpus_and_their_mask(tmp_path, mask, count):
    names = ["dev/nvidia0", "dev/nvidia1", "dev/nvidia2", "dev/nvidiactl"]
    env = {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}
    assert detect_gpus(env, stand_in_kernel(tmp_path, dict.fromkeys(names, ""))).count == count


def test_amd_gpus_are_told_from_cpus(tmp_path):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    stand_in_kernel(tmp_path, {f"{nodes}/0/gpu_id": "0\n", f"{nodes}/1/gpu_id": "4321\n"})
    assert detect_gpus({}, tmp_path) == NodeGpus("rocm", 1)


def test_intel_tiles_count_and_integrated_graphics_do_not(tmp_path):
    for number, slot in ((128, "0000:00:02.0"), (129, "0000:18:00.0")):
        stand_in_kernel(tmp_path / slot, {"vendor": "0x8086\n", "tile0/x": "", "tile1/x": ""})
        (tmp_path / f"sys/class/drm/renderD{number}").mkdir(parents=True)
        (tmp_path / f"sys/class/drm/renderD{number}/device").symlink_to(tmp_path / slot)
    assert detect_gpus({}, tmp_path) == NodeGpus("xpu", 2)
    assert detect_gpus({"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}, tmp_path) == NodeGpus("xpu", 1)


def test_the_driver_and_a_chosen_vendor(tmp_path):
    files = {"dev/nvidia0": "", "sys/module/nvidia/version": "580.65.06\n"}
    stand_in_kernel(tmp_path, files | {"sys/class/kfd/kfd/topology/nodes/1/gpu_id": "1"})
    assert detect_gpus({}, tmp_path) == NodeGpus("cuda", 1, driver="580.65.06")
    assert detect_gpus({}, tmp_path, wanted="rocm") == NodeGpus("rocm", 1)


def test_whole_cards_halve_a_sites_tiles(tmp_path):
    env = {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}
    assert discover_allocation(env, hostfile(tmp_path, "x4117c4s5b0n0")).gpus == NodeGpus("xpu", 6)


@pytest.mark.parametrize(
    ("names", "slots"),
    [
        ("a.1.example.test a.2.example.test", [1, 1]),
        ("b a b.cluster.example", [2, 1]),
        ("10.0.0.1 10.0.0.2", [1, 1]),
        ("x1921c0s0b0n0 X1921c0s0b0n0.hostmgmt2001.cm x1921c0s0b0n0-hsn0.hsn.cm.sunspot", [3]),
    ],
)
def test_only_a_sites_suffixes_or_a_bare_name_make_two_names_one_node(tmp_path, names, slots):
    found = discover_allocation({}, hostfile(tmp_path, names.replace(" ", "\n")))
    assert list(found.slots.values()) == slots


def test_a_bare_name_that_may_be_two_nodes_is_refused(tmp_path):
    with pytest.raises(EzpzError, match=r"a may be a\.1\.test or a\.2\.test"):
        discover_allocation({}, hostfile(tmp_path, "a.1.test\na.2.test\na\n"))


def test_a_heterogeneous_job_is_named_as_such():
    with pytest.raises(EzpzError, match="heterogeneous Slurm jobs are not supported"):
        discover_allocation({"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST_HET_GROUP_0": "n1"})
