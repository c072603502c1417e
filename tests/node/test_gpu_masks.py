import pytest

from ezpz.control.messages import UseGpus
from ezpz.node.gpu_masks import claimed_gpu_env, gpu_mask_env

CUDA, HIP, ZE = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"


def ranks_mask(name, inherited, env, is_cli_node=False):
    order = UseGpus("cuda", {name: inherited}, "first", (), False)
    return {**env, **gpu_mask_env(order, env, is_cli_node)}.get(name)


@pytest.mark.parametrize(
    ("inherited", "own", "is_cli_node", "expected"),
    [
        ("GPU-a,GPU-b", "GPU-c,GPU-d", False, "GPU-c,GPU-d"),
        ("MIG-a", None, False, None),
        ("GPU-a,GPU-b", None, True, "GPU-a,GPU-b"),
        ("GPU-b", "GPU-a,GPU-b", True, "GPU-b"),
        ("2,3", "GPU-c,GPU-d", False, "2,3"),
        ("0,1", "2,3", False, "2,3"),
        ("0,1", "1", True, "1"),  # The launcher has given each task a GPU.
        ("0,1", None, False, "0,1"),
    ],
)
@pytest.mark.parametrize("name", [CUDA, "ROCR_VISIBLE_DEVICES"])
def test_a_node_keeps_its_own_mask(name, inherited, own, is_cli_node, expected):
    assert ranks_mask(name, inherited, {name: own} if own else {}, is_cli_node) == expected


def test_a_task_that_ssh_started_gets_the_mask_from_the_file_of_pbss_hook(tmp_path):
    (tmp_path / "7.pbs.env").write_text(f"{CUDA}=GPU-c,GPU-d\nCUDA_DEVICE_ORDER=PCI_BUS_ID")
    env = {"PBS_JOBID": "7.pbs", "PBS_NODEFILE": str(tmp_path / "7.pbs")}
    assert ranks_mask(CUDA, "GPU-a,GPU-b", env) == "GPU-c,GPU-d"


@pytest.mark.parametrize(
    ("vendor", "env", "expected"),
    [
        ("cuda", {}, {CUDA: "1,2"}),
        ("cuda", {CUDA: "GPU-a,GPU-b,GPU-c"}, {CUDA: "GPU-b,GPU-c"}),
        ("cuda", {CUDA: "4"}, {CUDA: ""}),
        ("rocm", {"ROCR_VISIBLE_DEVICES": "4,5,6"}, {HIP: "1,2"}),
        ("rocm", {CUDA: "4,5,6"}, {HIP: "5,6"}),
        ("xpu", {ZE: "0.0,0.1,1.0"}, {ZE: "0.1,1.0"}),
    ],
)
def test_a_claim_picks_among_the_nodes_own(vendor, env, expected):
    assert claimed_gpu_env(vendor, [1, 2], env) == expected
