"""Plans for machines that are not here. `UPDATE_GOLDEN=1 ci/test --quick` rewrites golden/."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from support import AWKWARD_WORDS, ROOT

from ezpz.cli.render.plan import print_plan
from ezpz.cluster.allocation import discover
from ezpz.cluster.gpus import Gpus
from ezpz.cluster.launchers import Hydra, IntelMpi, OpenMpi, Pals, Srun
from ezpz.engines import engine_kind
from ezpz.engines.apptainer.engine import Apptainer
from ezpz.errors import EzpzError
from ezpz.images.store import Image
from ezpz.launch.planning.layout import Counts, choose_layout
from ezpz.launch.planning.plan import make_plan
from ezpz.launch.planning.request import FabricFiles, Request, Surroundings
from ezpz.node import scripts

TRAIN = Request(["python3", "train.py"])
APPTAINER = Apptainer("apptainer", as_root=False)
CACHE = f"ezpz-{os.getuid()}/images/abc.sif"
SLINGSHOT = {
    "libfabric.so.1": "/opt/cray/libfabric/1.22.0/lib64/libfabric.so.1",
    "libcxi.so.1": "/usr/lib64/libcxi.so.1",
}


def slurm(nodes, **more):
    return {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": nodes, **more}


FRONTIER = slurm("frontier[00001-00002]", SLURM_NETWORK="disable_rdzv_get")
# The job's hosts or variables, and the plugin that its nodes have.
SITES = {
    "aurora": ([f"x4117c4s{n}b0n0.hsn.cm.aurora.alcf.anl.gov" for n in (5, 6)], {}),
    "sunspot": ([f"x1921c0s{n}b0n0-hsn0.hsn.cm.sunspot.alcf.anl.gov" for n in (0, 1)], {}),
    "polaris": (
        [f"x3005c0s{n}b0n0.hsn.cm.polaris.alcf.anl.gov" for n in (1, 7)],
        {"libnccl-net.so": "/soft/libraries/aws-ofi-nccl/v1.9.1-aws/lib/libnccl-net.so"},
    ),
    "frontier": (FRONTIER, {"librccl-net.so": "/sw/frontier/plugin/lib/librccl-net.so"}),
    "perlmutter": (slurm("nid[001000-001001]", NERSC_HOST="perlmutter"), {}),
}


def plan(job, request=TRAIN, *, launcher=None, engine=None, libraries=(), **more):
    """`more` has changes to the surroundings, and `metadata`, `gpus`, `counts` or `variables`."""
    if isinstance(job, list):
        Path("nodes").write_text("\n".join(job))
        job = {"PBS_JOBID": "1.pbs", "PBS_NODEFILE": "nodes"}
    env = {"USER": "me", "HOME": "/home/me", **job, **more.pop("variables", {})}
    allocation = discover(env, gpu=request.gpu)
    allocation = allocation._replace(gpus=more.pop("gpus", allocation.gpus))
    site, vendor = allocation.site, allocation.gpus.vendor or "cpu"
    launcher = launcher or (Srun("srun") if "SLURM_JOB_ID" in env else Pals("mpiexec"))
    if not engine and site and site.container.engine == "podman-hpc":
        engine = engine_kind("podman-hpc")("podman-hpc", limits=["memlock=-1:-1"])
    metadata = more.pop("metadata", {"vendor": vendor})
    image = metadata and Image(
        f"ezpz:{metadata['vendor']}", Path("/store/abc.sif"), "abc", 1, metadata
    )
    layout = choose_layout(allocation, more.pop("counts", Counts()), env)
    files = FabricFiles(dict(libraries), ["/dev/cxi0", "/dev/cxi1"] if site else [])
    here = Surroundings(allocation, launcher, env, "/cwd", "ID", 29400, engine or APPTAINER)
    return make_plan(request, layout, image, here._replace(fabric=files, **more))


def site_plan(name, request=TRAIN, **more):
    job, plugin = SITES[name]
    return plan(job, request, **{"libraries": SLINGSHOT | plugin, **more})


@pytest.mark.parametrize("name", SITES)
def test_each_sites_plan_on_its_fabric(name, capsys):
    result = site_plan(name)
    assert result.fabric.name == "Slingshot" and not result.notes
    print_plan(result)
    departures = "".join(f"departure  {line}\n" for line in result.allocation.site.departures)
    text = capsys.readouterr().out + departures
    for here, anywhere in ((sys.executable, "PYTHON"), (str(ROOT), "EZPZ")):
        text = text.replace(here, anywhere)
    text = text.replace(f"/ezpz-{os.getuid()}/", "/ezpz-UID/")
    golden = Path(__file__).with_name("golden") / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(text)
    assert text == golden.read_text() and departures


def test_a_job_without_the_directives_names_them_and_goes_on():
    result = site_plan("frontier", variables={"SLURM_NETWORK": ""}, missing_paths={"/mnt/bb/me"})
    assert result.container.name == f"/tmp/{CACHE}" and "/mnt/bb/me" not in result.container.argv
    assert "`-C nvme`" in result.notes[0] and "`--network=disable_rdzv_get`" in result.notes[1]
    assert result.fabric.name and "FI_CXI_RDZV_PROTO" not in result.fabric.variables
    chosen = site_plan("frontier", variables={"EZPZ_STAGE_DIR": "/ssd"})
    assert chosen.container.name == f"/ssd/{CACHE}"


def test_the_users_variables_win():
    mine = {"CCL_OP_SYNC": "0", "CCL_ATL_TRANSPORT": "mpi", "https_proxy": ""}
    result = site_plan("aurora", Request(["true"], {"FI_MR_CACHE_MONITOR": "off"}), variables=mine)
    env = result.describe()["env"]
    assert not env.keys() & {*mine, "http_proxy"} and env["FI_MR_CACHE_MONITOR"] == "off"
    assert result.notes == ["your own variables replace Aurora's CCL_ATL_TRANSPORT=ofi"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("aurora", {"libraries": {}}, "libfabric.so.1, libcxi.so.1 is not in /opt/cray"),
        ("aurora", {"variables": {"FI_PROVIDER": "tcp"}}, "FI_PROVIDER=tcp is set"),
        ("polaris", {"variables": {"NCCL_NET": "Socket"}}, "NCCL_NET=Socket is set"),
        (
            "polaris",
            {"metadata": None, "libraries": {}},
            "libnccl-net.so is not on LD_LIBRARY_PATH",
        ),
        ("perlmutter", {"engine": APPTAINER}, "libnccl-net.so is not in"),
    ],
)
def test_falling_back_to_tcp_is_a_warning_a_choice_or_an_error(name, change, cause):
    (warning,) = site_plan(name, **change).notes
    assert "will use TCP" in warning and cause in warning
    with pytest.raises(EzpzError, match=cause):
        site_plan(name, TRAIN._replace(fabric="require"), **change)
    chosen = site_plan(name, TRAIN._replace(fabric="tcp"), **change)
    assert not chosen.notes and {"tcp", "Socket"} & {*chosen.fabric.variables.values()}
    assert not site_plan(name, counts=Counts(nodes=1), **change).notes


@pytest.mark.parametrize(
    ("engine", "cuda", "rocm", "xpu"),
    [
        ("apptainer", "--nv", "--rocm", ""),
        ("docker", "--gpus=all", "--device=/dev/kfd --device=/dev/dri", "INTEL"),
        ("podman", "--device=nvidia.com/gpu=all", "--device=/dev/kfd --device=/dev/dri", "INTEL"),
        ("podman-hpc", "--gpu", "--device=/dev/kfd --device=/dev/dri", "INTEL"),
    ],
)
def test_gpu_passthrough(engine, cuda, rocm, xpu):
    engine = APPTAINER if engine == "apptainer" else engine_kind(engine)(engine)
    xpu = xpu and "--device=/dev/dri --volume=/dev/dri/by-path:/dev/dri/by-path:ro"
    theirs = {"engine": engine, "metadata": {"vendor": None}}
    without = plan(slurm("a"), TRAIN._replace(gpu="none"), **theirs)
    assert without.env["TORCH_DEVICE"] == "cpu"
    for vendor, flags in (("cuda", cuda), ("rocm", rocm), ("xpu", xpu)):
        argv = plan(slurm("a"), TRAIN._replace(gpu=vendor), **theirs).container.argv
        assert [word for word in argv if word not in without.container.argv] == flags.split()


def test_an_image_that_does_not_fit_the_gpus_is_explained():
    with pytest.raises(
        EzpzError, match=r"for NVIDIA GPUs and the nodes have Intel's; use ezpz:xpu"
    ):
        site_plan("aurora", metadata={"vendor": "cuda"})
    new = {"vendor": "cuda", "cuda": "13.0"}
    with pytest.raises(EzpzError, match=r"needs driver 580 .* 535.54; .* CUDA 12"):
        site_plan("polaris", metadata=new, gpus=Gpus("cuda", 4, driver="535.54"))
    assert not site_plan("polaris", metadata=new, gpus=Gpus("cuda", 4, driver="580.65")).notes
    assert "leaves the GPUs idle" in site_plan("polaris", metadata={"vendor": "cpu"}).notes[0]


def test_a_secret_reaches_the_ranks_but_no_plan():
    command = [
        "train",
        "--hf-token",
        "s3cret-1",
        "--api_key=s3cret-2",
        "https://me:s3cret@x/",
        "--tokenizer",
        "gpt2",
    ]
    request = Request(
        [*command, "-d", "s3cret-from-env", "a.py --token s3cret b"], {"WANDB_API_KEY": "s3cret"}
    )
    result = plan(FRONTIER, request, variables={"AWS_SECRET_ACCESS_KEY": "s3cret-from-env"})
    assert result.env["WANDB_API_KEY"] == "s3cret" and result.command == request.command
    assert "s3cret" not in str(result.describe()) and "gpt2" in result.describe()["command"]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("torchrun train.py", "torchrun"),
        ("env A=/b /venv/bin/python3 -u -m torch.distributed.run x.py", "torchrun"),
        ("uv run accelerate launch x.py", "accelerate"),
        ("python3 train.py torchrun", None),
        ("accelerate env", None),
    ],
)
def test_a_launcher_as_the_command_gets_one_task_per_node(line, name):
    result = site_plan("aurora", Request(line.split()))
    assert (result.nested and result.nested.name) == name and result.layout.ranks == 24
    assert ({"--ppn=1", "--cpu-bind=none"} <= {*result.argv}) == bool(name)


@pytest.mark.parametrize("line", ["torchrun --standalone x.py", "deepspeed x.py"])
def test_launchers_that_would_train_alone_on_each_node_are_refused(line):
    with pytest.raises(EzpzError, match="each node"):
        plan(FRONTIER, Request(line.split()))


@pytest.mark.parametrize("dialect", [Srun, Pals, Hydra, IntelMpi, OpenMpi])
def test_nothing_outgrows_the_kernels_limit_on_10_000_hosts(dialect, capsys):
    hosts = [
        f"x4{n // 64:03}c{n // 8 % 8}s{n % 8}b0n0.hsn.cm.aurora.alcf.anl.gov" for n in range(10_000)
    ]
    result = plan(hosts, launcher=dialect("launcher"), libraries=SLINGSHOT)
    assert result.layout.ranks == 120_000 and len(result.hostfile_text.splitlines()) == 10_000
    # One argument or variable may have 128 KiB; the whole of this stays far under that.
    assert sum(map(len, [*result.argv, *result.container.argv, *result.env.values()])) < 4096
    print_plan(result)
    assert len(capsys.readouterr().out) < 8192


def test_any_words_and_values_survive_the_scripts(tmp_path):
    rng = random.Random(0)
    pieces = [*AWKWARD_WORDS, *"'\"\\$`!#&|<>(){}[]~=%\t\r\x01", "\udcff"]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(5)))

    for number in range(60):
        (cwd := tmp_path / f"{number}{text()}").mkdir()
        words, value = [text() for _ in range(4)], text()
        show = ["/bin/sh", "-c", 'printf "%s\\0" "$PWD" "$VALUE" "$@"', "sh", *words]
        scripts.write_inner(tmp_path, str(cwd), {"VALUE": value}, show)
        output = subprocess.run(["/bin/sh", tmp_path / "inner"], capture_output=True).stdout
        assert os.fsdecode(output).split("\0")[:-1] == [str(cwd), value, *words]
