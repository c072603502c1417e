"""Plans for machines that are not here. `UPDATE_GOLDEN=1 ci/test --quick` rewrites golden/."""

import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
from plans import APPTAINER, CACHE, FRONTIER, SITES, SLINGSHOT, TRAIN, plan, site_plan, slurm
from support import AWKWARD_WORDS, ROOT

from ezpz.cli.launch import print_launch_plan
from ezpz.cluster.gpus import NodeGpus
from ezpz.cluster.launchers import HydraLauncher, IntelMpiLauncher, OpenMpiLauncher, PalsLauncher
from ezpz.cluster.schedulers.slurm import SrunLauncher
from ezpz.common.errors import EzpzError
from ezpz.engines import engine_class
from ezpz.launch.errands import pickle_for_errand
from ezpz.launch.prepare import find_launcher_in_script
from ezpz.launch.request import LaunchRequest
from ezpz.node import container


@pytest.mark.parametrize("name", SITES)
def test_each_sites_plan_on_its_fabric(name, capsys):
    result = site_plan(name)
    assert not result.notes
    print_launch_plan(result)
    departures = "".join(f"departure  {line}\n" for line in result.allocation.site.departures)
    text = capsys.readouterr().out + departures
    for here, anywhere in ((sys.executable, "PYTHON"), (str(ROOT), "EZPZ")):
        text = text.replace(here, anywhere)
    text = text.replace(f"/ezpz-{os.getuid()}/", "/ezpz-UID/")
    golden = Path(__file__).with_name("golden") / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(text)
    assert text == golden.read_text()
    assert pickle.loads(pickle_for_errand(result)).argv == result.argv


def test_a_job_without_the_directives_names_them_and_goes_on():
    result = site_plan("frontier", variables={"SLURM_NETWORK": ""}, missing_paths={"/mnt/bb/me"})
    assert result.container.name == f"/tmp/{CACHE}" and "/mnt/bb/me" not in result.container.argv
    assert "`-C nvme`" in result.notes[0] and "`--network=disable_rdzv_get`" in result.notes[1]
    assert result.fabric.name and "FI_CXI_RDZV_PROTO" not in result.fabric.variables
    chosen = site_plan("frontier", variables={"EZPZ_STAGE_DIR": "/ssd"})
    assert chosen.container.name == f"/ssd/{CACHE}"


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
    engine = APPTAINER if engine == "apptainer" else engine_class(engine)(engine)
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
        site_plan("polaris", metadata=new, gpus=NodeGpus("cuda", 4, driver="535.54"))
    assert not site_plan(
        "perlmutter", metadata=new, gpus=NodeGpus("cuda", 4, driver="580.65")
    ).notes
    assert "leaves the GPUs idle" in site_plan("polaris", metadata={"vendor": "cpu"}).notes[0]


@pytest.mark.parametrize(
    ("site", "metadata", "has"),
    [
        ("aurora", {"vendor": "xpu", "torch": "2.10.0+xpu"}, "oneAPI 2025.3 and Aurora has 2026.1"),
        ("aurora", {"vendor": "xpu", "torch": "2.13.0+xpu", "oneapi": "2026.0.0"}, "oneAPI 2026.0"),
        ("frontier", {"vendor": "rocm", "torch": "2.9.1+rocm6.4"}, "with torch 2.10.0+rocm7.1"),
        ("polaris", {"vendor": "cuda", "cuda": "13.0"}, "with torch 2.13.0+cu126"),
        ("aurora", {"vendor": "xpu", "torch": "2.14.1+xpu", "oneapi": "2026.1.0"}, None),
        ("polaris", {"vendor": "cuda", "cuda": "12.8"}, None),
    ],
)
def test_a_torch_for_another_toolkit_than_the_sites_gets_a_warning(site, metadata, has):
    notes = site_plan(site, metadata=metadata).notes
    assert [has in note for note in notes] == ([True] if has else [])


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
    request = LaunchRequest(
        [*command, "-d", "s3cret-from-env", "a.py --token s3cret b"], {"WANDB_API_KEY": "s3cret"}
    )
    variables = {"AWS_SECRET_ACCESS_KEY": "s3cret-from-env"}  # pragma: allowlist secret
    result = plan(FRONTIER, request, variables=variables)
    assert result.env["WANDB_API_KEY"] == "s3cret" and result.command == request.command
    assert "s3cret" not in str(result.as_json_dict()) and "gpt2" in result.as_json_dict()["command"]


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
    result = site_plan("aurora", LaunchRequest(line.split()))
    assert (result.nested and result.nested.name) == name and result.layout.ranks == 24
    assert ({"--ppn=1", "--cpu-bind=none"} <= {*result.argv}) == bool(name)


@pytest.mark.parametrize(
    "line",
    [
        *("torchrun --standalone x.py", "torchrun --nnodes=1 x.py", "deepspeed x.py"),
        "accelerate launch --num_machines 1 x.py",
    ],
)
def test_launchers_that_would_train_alone_on_each_node_are_refused(line):
    with pytest.raises(EzpzError, match="each node"):
        plan(FRONTIER, LaunchRequest(line.split()))
    assert plan(slurm("a"), LaunchRequest(line.split())).nested


def test_so_is_a_script_that_calls_one():
    command = ["sh", "-c", "cd data && torchrun --standalone x.py"]
    with pytest.raises(EzpzError, match="`--standalone`, torchrun trains alone"):
        plan(FRONTIER, LaunchRequest(command), nested_in_script=find_launcher_in_script(command))


@pytest.mark.parametrize(
    "dialect", [SrunLauncher, PalsLauncher, HydraLauncher, IntelMpiLauncher, OpenMpiLauncher]
)
def test_nothing_outgrows_the_kernels_limit_on_10_000_hosts(dialect, capsys):
    hosts = [
        f"x4{n // 64:03}c{n // 8 % 8}s{n % 8}b0n0.hsn.cm.aurora.alcf.anl.gov" for n in range(10_000)
    ]
    result = plan(hosts, launcher=dialect("launcher"), libraries=SLINGSHOT)
    assert result.layout.ranks == 120_000 and len(result.hostfile_text.splitlines()) == 10_000
    # One argument or variable may have 128 KiB; the whole of this stays far under that.
    assert sum(map(len, [*result.argv, *result.container.argv, *result.env.values()])) < 4096
    print_launch_plan(result)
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
        container.write_command_script(tmp_path, str(cwd), {"VALUE": value}, show)
        output = subprocess.run(["/bin/sh", tmp_path / "inner"], capture_output=True).stdout
        assert os.fsdecode(output).split("\0")[:-1] == [str(cwd), value, *words]
