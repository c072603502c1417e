"""What a recipe, and the wall between host and image, make of a plan."""

import copy
import os
import shutil
from pathlib import Path

import pytest
from plans import APPTAINER, TRAIN, at_site, plan, prepared, site_plan, slurm
from support import need

from ezpz.cluster.gpus import NodeGpus
from ezpz.cluster.network import detect_fast_network
from ezpz.common.errors import EzpzError
from ezpz.engines import engine_class
from ezpz.engines.oci import expand_device_globs
from ezpz.fabric.candidates import find_fabric_recipes
from ezpz.fabric.choice import FabricChoice, FabricReport
from ezpz.fabric.default_recipes import DEFAULT_RECIPE_NAMES, default_fabric_recipes
from ezpz.launch.plan import fabric_inputs, make_plan
from ezpz.launch.request import LaunchRequest, RankCounts

FRAMEWORKS = {
    "CCL_ROOT": "/opt/aurora/oneapi/ccl/latest",
    "ONEAPI_ROOT": "/opt/aurora/oneapi",
    "CCL_PROCESS_LAUNCHER": "pmix",
    "CCL_ATL_TRANSPORT": "mpi",
    "CCL_KVS_MODE": "mpi",
    "FI_PROVIDER": "cxi,tcp;ofi_rxm",
    "FI_PROVIDER_PATH": "/opt/aurora/oneapi/mpi/latest/opt/mpi/libfabric/lib/prov",
}
LIBFABRIC = next(Path("/usr/lib").glob("*/libfabric.so.1"), None)


def seen_by_ranks(result):
    inherited = {k: v for k, v in result.user_env.items() if k not in result.unset}
    return {**inherited, **result.env, **result.fabric.variables}


def test_tuning_values_and_exports_are_the_users():
    mine = {"CCL_OP_SYNC": "0", "CCL_ZE_IPC_EXCHANGE": "pidfd", "https_proxy": ""}
    exports = {"FI_MR_CACHE_MONITOR": "off", "CCL_ROOT": "/mine", "FI_PROVIDER": "opx"}
    result = site_plan("aurora", LaunchRequest(["true"], exports), variables=FRAMEWORKS | mine)
    env = seen_by_ranks(result)
    assert (mine | exports).items() <= env.items() and "http_proxy" not in env
    assert result.notes == ["your own variables replace Aurora's CCL_ZE_IPC_EXCHANGE=sockets"]


@pytest.mark.parametrize(
    ("change", "transport", "provider"),
    [
        ({}, "mpi", "cxi"),
        ({"libraries": {}}, "ofi", "tcp"),
        ({"counts": RankCounts(1)}, "ofi", "tcp"),
    ],
)
def test_what_auroras_module_chooses_stays_outside(change, transport, provider):
    result = site_plan("aurora", variables=FRAMEWORKS, **change)
    env = seen_by_ranks(result)
    assert {name: env[name] for name in FRAMEWORKS if name in env} == {
        "CCL_ROOT": "/venv",
        "CCL_PROCESS_LAUNCHER": "torchrun",
        "CCL_ATL_TRANSPORT": transport,
        "FI_PROVIDER": provider,
        **({"CCL_KVS_MODE": "mpi"} if transport == "mpi" else {}),
    }
    assert {*result.host_only_variables} == {*FRAMEWORKS}


@pytest.mark.parametrize(
    ("change", "expected"),
    [({}, None), ({"counts": RankCounts(1)}, None), ({"libraries": {}}, "Socket")],
)
def test_a_modules_network_is_not_asked_of_an_image_without_its_plugin(change, expected):
    result = site_plan("polaris", variables={"NCCL_NET": "AWS Libfabric"}, **change)
    assert seen_by_ranks(result).get("NCCL_NET") == expected


def test_with_no_image_only_what_is_on_one_node_stays_behind():
    variables = FRAMEWORKS | {"WANDB_SERVICE": "3-1-unix-/tmp/wandb/socket"}
    assert site_plan("aurora", variables=variables, metadata=None).unset == ["WANDB_SERVICE"]
    assert not plan({}, variables=variables, metadata=None).unset


@pytest.mark.parametrize(
    ("job", "threads", "exports", "is_kept"),
    [
        (["a", "b"], "64", {}, False),
        (["a", "b"], "4", {}, True),
        (["a", "b"], "64", {"OMP_NUM_THREADS": "64"}, True),
        (slurm("a"), "64", {}, True),
    ],
)
def test_the_thread_count_that_pbs_sets_is_not_the_users(job, threads, exports, is_kept):
    variables = {"OMP_NUM_THREADS": threads, "NCPUS": "64"}
    result = plan(job, LaunchRequest(["true"], exports), variables=variables)
    assert ("OMP_NUM_THREADS" in seen_by_ranks(result)) == is_kept


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("aurora", {"libraries": {}}, "libfabric.so.1, libcxi.so.1 is not in /opt/cray"),
        ("aurora", {"variables": {"FI_PROVIDER": "tcp"}}, "FI_PROVIDER=tcp is set"),
        ("aurora", {"variables": {"I_MPI_OFI_PROVIDER": "tcp"}}, "I_MPI_OFI_PROVIDER=tcp is set"),
        ("polaris", {"variables": {"NCCL_NET": "Socket"}}, "NCCL_NET=Socket is set"),
        ("polaris", {"metadata": None, "libraries": {}}, "libnccl-net.so is not on LD_LIBRARY"),
        ("perlmutter", {"engine": APPTAINER}, "libnccl-net.so is not in"),
    ],
)
def test_falling_back_to_tcp_is_a_warning_a_choice_or_an_error(name, change, cause):
    (warning,) = site_plan(name, **change).notes
    assert "will use TCP" in warning and cause in warning
    with pytest.raises(EzpzError, match=cause):
        site_plan(name, TRAIN._replace(fabric="require"), **change)
    chosen = site_plan(name, TRAIN._replace(fabric="tcp"), **change)
    assert not chosen.notes and {"tcp", "Socket"} & {*seen_by_ranks(chosen).values()}
    assert not site_plan(name, counts=RankCounts(nodes=1), **change).notes


def test_tcp_keeps_the_sites_interface():
    Path("lab.toml").write_text(
        '[fabric]\nname = "100GbE"\nvariables = { NCCL_SOCKET_IFNAME = "ens1", NCCL_CROSS_NIC = 1 }'
    )
    result = plan(slurm("a,b", EZPZ_SITE="lab.toml"), TRAIN._replace(fabric="tcp"))
    assert result.fabric.variables["NCCL_SOCKET_IFNAME"] == "ens1"
    assert "NCCL_CROSS_NIC" not in result.fabric.variables


def test_a_recipe_by_name_is_pinned_and_has_no_fallback():
    result = site_plan("polaris", TRAIN._replace(fabric="plugin-1.6"))
    assert result.fabric.recipe == "plugin-1.6"
    assert result.fabric.variables["NCCL_NET"] == "AWS Libfabric"
    with pytest.raises(EzpzError, match=r"cannot use Slingshot: libnccl-net\.so.* is not in"):
        site_plan("polaris", TRAIN._replace(fabric="plugin-1.6"), libraries={})
    with pytest.raises(EzpzError, match="did you mean mpi"):
        site_plan("aurora", TRAIN._replace(fabric="mip"))


@pytest.mark.parametrize(
    ("proof", "pins"),
    [
        (("nccl", "verbs", "IBext_v8"), {"NCCL_NET": "IBext_v8"}),
        (("nccl", "efa", "Libfabric"), {"NCCL_NET": "Libfabric", "FI_PROVIDER": "efa"}),
        (("nccl", "fastrak", "FasTrak"), {"NCCL_NET": "FasTrak"}),
        (("xccl", "psm3", ""), {"FI_PROVIDER": "psm3"}),
        (("gloo", "tcp", ""), {}),
    ],
)
def test_a_winner_is_pinned_to_what_its_log_showed(proof, pins):
    job = prepared(slurm("a,b"), gpus=NodeGpus("cuda", 4))
    choice = FabricChoice(job.context.fabric.viable[0], FabricReport(*proof, 1e9, 2, "2026-01-01"))
    assert make_plan(*job.with_fabric_choice(choice)).fabric.variables == pins


@pytest.mark.parametrize(
    ("site", "more", "viable"),
    [
        ("aurora", {}, ["mpi-kvs", "mpi", "ofi"]),
        ("aurora", {"request": LaunchRequest(["torchrun", "x.py"])}, ["ofi"]),
        ("perlmutter", {"metadata": {"vendor": "cuda", "cuda": "13.0"}}, ["nccl-cu13", "nccl"]),
        ("perlmutter", {"metadata": {"vendor": "cuda", "cuda": "12.6"}}, ["nccl-cu12", "nccl"]),
    ],
)
def test_recipes_that_cannot_suit_are_not_tried(site, more, viable):
    assert [one.recipe.name for one in at_site(site, **more).context.fabric.viable] == viable


def add_adapter(name, layer, state="4: ACTIVE", driver="mlx5_core"):
    """As the kernel shows one."""
    (port := Path("sys/class/infiniband", name, "ports/1")).mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    (port / "link_layer").write_text(f"{layer}\n")
    (port.parents[1] / "device").mkdir()
    (port.parents[1] / "device/driver").symlink_to(f"../../drivers/{driver}")


@pytest.mark.parametrize(
    ("adapter", "vendor", "network", "recipes"),
    [
        (("mlx5_0", "InfiniBand"), "cuda", "InfiniBand", {"verbs": ""}),
        (("mlx5_0", "Ethernet"), "xpu", "RoCE", {"verbs": "verbs", "psm3": "psm3"}),
        (("mlx5_0", "InfiniBand", "1: DOWN"), "cuda", "", {"image": "any"}),
        (("rdmap0", "Unknown", "4: ACTIVE", "efa"), "cuda", "EFA", {"efa": "efa", "image": "efa"}),
        (None, "xpu", "Slingshot", {"cxi": "cxi", "image": "cxi"}),
    ],
)
def test_with_no_site_the_nodes_adapters_give_the_recipes(adapter, vendor, network, recipes):
    if adapter:
        add_adapter(*adapter)
    else:
        add_adapter("management", "Ethernet")
        Path("dev/cxi0").mkdir(parents=True)
    fabric = default_fabric_recipes(vendor, *detect_fast_network(Path.cwd()))
    assert (fabric.name, {one.name: one.provider for one in fabric.recipes}) == (network, recipes)


@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_with_no_site_slingshot_is_tried_with_the_sites_settings_first(vendor):
    Path("dev/cxi0").mkdir(parents=True)
    tuned, auto, plain, images = default_fabric_recipes(
        vendor, *detect_fast_network(Path.cwd())
    ).recipes
    polaris = at_site("polaris").context.allocation.site.fabric.recipes[0].variables
    assert polaris.keys() - tuned.variables.keys() == {
        "NCCL_COLLNET_ENABLE",
        "OFI_NCCL_PROGRESS_MODEL",
    }
    assert tuned.variables.items() <= auto.variables.items() <= polaris.items()
    assert "OFI_NCCL_PROGRESS_MODEL" in auto.variables and "NCCL_CROSS_NIC" not in plain.variables
    assert {one.name for one in (tuned, auto, plain, images)} <= {*DEFAULT_RECIPE_NAMES}


def test_infiniband_is_required_of_nccl_unless_the_user_turned_it_off():
    add_adapter("mlx5_0", "InfiniBand")
    job = {"job": slurm("a,b"), "gpus": NodeGpus("cuda", 4)}
    required = plan(request=TRAIN._replace(fabric="require"), **job)
    assert required.fabric.variables == {"NCCL_NET": "IB"}
    assert "NCCL_IB_DISABLE=1 is set" in plan(variables={"NCCL_IB_DISABLE": "1"}, **job).notes[0]


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_an_oci_engine_gets_the_verbs_devices_that_each_node_has(engine):
    argv = plan(slurm("a"), engine=engine_class(engine)(engine)).container.argv
    assert "--device=/dev/infiniband/*" in argv
    words = [
        "--device=/dev/nul*",
        "--device=/dev/absent/*",
        "--device=/dev/sh*",
        "--device=/dev/kfd",
    ]
    assert expand_device_globs(words) == ["--device=/dev/null", "--device=/dev/kfd"]


@pytest.mark.parametrize("variable", ["NCCL_NET_PLUGIN", "LD_LIBRARY_PATH"])
def test_the_users_own_plugin_is_tried_first(variable, tmp_path):
    need(LIBFABRIC, "libfabric")
    (tmp_path / "mine").mkdir()
    plugin = shutil.copy(LIBFABRIC, tmp_path / "mine/libnccl-net.so")
    value = str(plugin if variable == "NCCL_NET_PLUGIN" else plugin.parent)
    request, layout, image, here = at_site(
        "polaris", variables={variable: value, "PATH": os.defpath}
    )
    own, *sites = find_fabric_recipes(fabric_inputs(request, layout, image, here)).candidates
    assert (own.recipe.name, own.libraries["libnccl-net.so"]) == ("own", str(plugin))
    assert own.recipe.provider == "cxi" and "libibverbs.so.1" in own.libraries and len(sites) == 3
    assert own.recipe.variables["OFI_NCCL_PROGRESS_MODEL"] == "AUTO"
    assert "NCCL_PROTO" not in own.recipe.variables


def test_polaris_tries_the_plugin_that_crashes_last_and_asks_only_new_ones_for_progress(tmp_path):
    request, layout, image, here = at_site("polaris", variables={"PATH": os.defpath})
    here = here._replace(allocation=copy.deepcopy(here.allocation))
    for recipe in here.allocation.site.fabric.recipes:
        recipe.library_path = [f"{tmp_path}{folder}" for folder in recipe.library_path]
    for version in ("1.6.0-libfabric-1.22.0", "1.9.1-aws", "1.16.3", "1.21.1"):
        (folder := tmp_path / f"soft/libraries/aws-ofi-nccl/v{version}/lib").mkdir(parents=True)
        (folder / "libnccl-net.so").touch()
    tried = [
        (
            Path(one.libraries["libnccl-net.so"]).parts[-3],
            one.recipe.variables.get("OFI_NCCL_PROGRESS_MODEL"),
        )
        for one in find_fabric_recipes(fabric_inputs(request, layout, image, here)).candidates
    ]
    assert tried == [("v1.21.1", "AUTO"), ("v1.6.0-libfabric-1.22.0", None), ("v1.9.1-aws", None)]
