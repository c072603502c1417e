"""The real oneCCL, Intel MPI and libfabric in an image, on CPU buffers."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import platformdirs
import pytest
from support import EZPZ, ROOT, need, recipes_of, run

from ezpz.engines import find_engine
from ezpz.sif import write_sif

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]

WHEELS = [
    "oneccl==2021.17.1",
    "oneccl-devel==2021.17.1",
    "impi-rt==2021.17.0",
    "intel-sycl-rt==2025.3.1",
]
UNUSED = shutil.ignore_patterns(
    "python3*", "*.a", "libccl.so", "*.so.1.0", "*jit*", "icx-*", "*.bc", "*.o"
)
SOURCES = ROOT / "tests/oneccl"
HOSTS_LIBRARIES = next(Path("/usr/lib").glob("*/libfabric.so.1"), Path()).parent
ON_DEBIAN = {
    "libraries": ["libfabric.so.1", "libpmix.so.2"],
    "library_path": [str(HOSTS_LIBRARIES)],
}
# What `module load frameworks` leaves on Aurora.
INHERITED = [
    {
        "CCL_ROOT": "/opt/aurora/26.26.0/oneapi/ccl/latest",
        "ONEAPI_ROOT": "/opt/aurora/26.26.0/oneapi",
    },
    {"CCL_PROCESS_LAUNCHER": "pmix"},
    {"FI_PROVIDER": "cxi"},
    {"FI_PROVIDER": "cxi,tcp;ofi_rxm"},
    {"CCL_ATL_TRANSPORT": "mpi", "CCL_KVS_MODE": "mpi"},
    {"FI_PROVIDER_PATH": "/opt/aurora/26.26.0/oneapi/mpi/latest/opt/mpi/libfabric/lib/prov"},
]
ALL_INHERITED = {name: value for some in INHERITED for name, value in some.items()}


@pytest.fixture(scope="module")
def oneccl_image(store, shared):
    """The CPU image's layer, with oneCCL found as torch's wheels find it: by an RPATH."""
    need(os.uname().machine == "x86_64", "x86-64")
    oneapi = platformdirs.user_cache_path("ezpz-tests") / "oneapi"
    if not (oneapi / "include/oneapi/ccl.hpp").exists():
        run(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--ignore-installed",
            "--prefix",
            oneapi,
            *WHEELS,
            timeout=900,
        )
    env = shared / "oneccl/env"
    shutil.copytree(oneapi / "lib", env / "lib", ignore=UNUSED)
    shutil.copytree(oneapi / "opt", env / "opt")
    shutil.copy(SOURCES / "xccl_stand_in.py", env)
    (env / "xccl.pth").write_text(
        'import os; os.getenv("TORCH_BACKEND") and __import__("xccl_stand_in")'
    )
    build = [
        "g++",
        "-std=c++17",
        f"-I{oneapi}/include",
        SOURCES / "collectives.cpp",
        f"-L{env}/lib",
    ]
    build += ["-l:libccl.so.1", "-Wl,--allow-shlib-undefined,--disable-new-dtags,-rpath,/env/lib"]
    run(*build, "-o", env / "all-reduce")
    run(*build, "-shared", "-fPIC", "-o", env / "libcollectives.so")

    layer = max((store.cache / "layers").glob("cpu-*"), key=lambda file: file.stat().st_mtime)
    squashfs = shutil.copy(layer, shared / "oneccl.squashfs")
    run(
        find_engine("apptainer").require_squashfs_tool("mksquashfs"),
        env.parent,
        squashfs,
        "-all-root",
        "-no-recovery",
    )
    metadata = store.resolve("ezpz:cpu").metadata | {"vendor": "xpu", "torch": "2.14.1+xpu"}
    write_sif(shared / "oneccl.sif", squashfs, metadata)
    squashfs.unlink()
    shutil.rmtree(env.parent)
    return shared / "oneccl.sif"


@pytest.fixture
def launch_on(job, oneccl_image):
    os.environ.update(TORCH_DEVICE="", TORCH_BACKEND="oneccl", EZPZ_HOME=str(Path.cwd() / "home"))

    def launch_on(kind, nodes, *flags):
        Path("address").unlink(missing_ok=True)
        os.environ["NGPU_PER_HOST"] = str(2 // nodes)
        chosen = ["--site", "site.toml", "--gpu", "xpu", "--image", oneccl_image, *flags]
        return [*job(kind, nodes), EZPZ, "launch", *chosen, "/env/all-reduce", "address"]

    return launch_on


def write_site(**changes):
    launch = '[launch]\nlauncher = "hydra"\ncpu_bind = "none"\n'
    Path("site.toml").write_text(f'extends = "aurora"\n{launch}{recipes_of("aurora", **changes)}')


def sums(result):
    return re.findall(r"^sum .*", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("inherited", [*INHERITED, ALL_INHERITED], ids=lambda env: "-".join(env))
def test_an_all_reduce_under_what_auroras_module_leaves(launch_on, nodes, inherited):
    """Aurora's libfabric is not here, so two nodes fall back to TCP."""
    write_site()
    result = run(*launch_on("pbs", nodes), env=inherited)
    assert sums(result) == ["sum 3 3"] * 2
    (line,) = re.findall("Dropped or replaced.*", result.stderr)
    assert all(name in line for name in inherited)
    assert ("Fabric: TCP; oneccl over tcp" in result.stderr) == (nodes == 2)


def test_the_same_variables_end_the_job_if_they_are_passed(launch_on):
    write_site()
    for name in ("CCL_PROCESS_LAUNCHER", "FI_PROVIDER", "FI_PROVIDER_PATH"):
        passed = ["--timeout", 20, "-x", f"{name}={ALL_INHERITED[name]}"]
        assert run(*launch_on("pbs", 1, *passed), status=None).returncode, name


def test_auroras_recipes_on_a_libfabric_without_cxi_fall_back_and_the_job_runs(launch_on):
    write_site(**ON_DEBIAN)
    result = run(*launch_on("pbs", 2), env=ALL_INHERITED)
    assert re.search("Recipe mpi is passed over: it crashed.*PMIX_Init", result.stderr)
    assert re.search("Recipe ofi is passed over: it crashed.*providers 0", result.stderr)
    assert "The job will use TCP" in result.stderr and sums(result) == ["sum 3 3"] * 2


def test_auroras_recipe_mpi_works_on_the_hosts_pmix_and_libfabric(old_slurm, launch_on):
    """Slurm's PMIx server stands in for that of PALS, and tcp for cxi.

    Only the system's Slurm is built for the system's PMIx.
    """
    variables = {"FI_PROVIDER": "tcp", "I_MPI_OFI_PROVIDER": "tcp"}
    write_site(**ON_DEBIAN, provider="tcp", variables=variables)
    env = ALL_INHERITED | {"SLURM_MPI_TYPE": "pmix"}
    result = run(*launch_on("slurm", 2), env=env)
    # This oneCCL takes CCL_KVS_MODE=mpi only from a program that has started MPI itself.
    assert re.search("Recipe mpi-kvs is passed over: it crashed", result.stderr)
    assert "Fabric: recipe mpi for Slingshot; oneccl over tcp" in result.stderr
    assert sums(result) == ["sum 3 3"] * 2
    again = run(*launch_on("slurm", 2, "-x", "I_MPI_DEBUG=2"), env=env)
    assert "Trying" not in again.stderr and "MPI startup(): libfabric version: 1.17" in again.stdout


def test_a_recipe_on_another_provider_is_passed_over_and_the_winner_is_pinned(launch_on):
    recipes = "".join(
        f'[[fabric.recipes]]\nname = "{name}"\nprovider = "{name}"\n' for name in ("verbs", "tcp-1")
    )
    Path("site.toml").write_text(recipes.replace('provider = "tcp-1"', 'provider = "tcp"'))
    result = run(*launch_on("pbs", 2, "--record", "run.json"))
    assert re.search("Recipe verbs is passed over: oneccl used tcp, not verbs", result.stderr)
    assert sums(result) == ["sum 3 3"] * 2
    assert json.loads(Path("run.json").read_text())["variables"]["FI_PROVIDER"] == "tcp"
