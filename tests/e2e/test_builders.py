"""The CPU image from scratch: by each engine alone, by an ordinary user, and without ezpz."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from ranks import free_port
from support import (
    EZPZ,
    ROOT,
    TRAINEE,
    ezpz,
    is_listening,
    need,
    run,
    serving,
    wait_for,
    write_program,
)

from ezpz.common.errors import EzpzError
from ezpz.engines import find_engine
from ezpz.images.bases import parse_base_image
from ezpz.images.recipe import load_recipe
from ezpz.store import Store

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(2400)]

SLOW = {"timeout": 1500}
AS_USER = [ROOT / "ci/testcluster", "as-user"]


@pytest.fixture(scope="module")
def base(shared):
    need(os.getuid() == 0 and shutil.which("mmdebstrap"), "root and mmdebstrap")
    tarball = shared / "bookworm.tar"
    run("sh", ROOT / "containers/bootstrap.sh", "mmdebstrap", "bookworm", tarball, **SLOW)
    return tarball


@pytest.fixture
def place(shared, store, monkeypatch):
    """A folder on a disk, which an ordinary user can use."""
    (folder := shared / "place").mkdir()
    monkeypatch.chdir(folder)
    os.environ.update(EZPZ_HOME=str(folder / "home"), EZPZ_STAGE_DIR=str(folder / "stage"))
    os.environ["TESTCLUSTER_SHARE"] = f"{ROOT}:{sys.base_prefix}"
    yield folder
    shutil.rmtree(folder)


def without_apptainer(*arguments, **options):
    """Run ezpz where there is neither Apptainer nor its squashfs tools."""
    hide = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
    helpers = Path(find_engine("apptainer").program_dir)
    need(helpers.is_relative_to(ROOT), "the Apptainer that ci/setup installs")
    return run("unshare", "--mount", "sh", "-c", hide, helpers, EZPZ, *arguments, **SLOW | options)


def inspect(name, **options):
    return json.loads(ezpz("image", "inspect", name, "--json", **options).stdout)


@pytest.mark.parametrize("name", ["docker", "podman"])
def test_an_oci_engine_alone_builds_runs_pushes_and_pulls(request, name, base, registry, place):
    engine = request.getfixturevalue(name)
    os.environ.update(EZPZ_ENGINE=name, no_proxy="a-host-of-ours.invalid")
    Path("ezpz.toml").write_text('name = "paper"\nvendor = "cpu"\npackages = ["einops"]')
    without_apptainer("lock")
    without_apptainer("image", "build", "--base", base)
    assert "is up to date" in without_apptainer("image", "build", "--base", base).stdout
    assert (
        "Installing packages"
        not in without_apptainer("image", "build", "cpu", "--base", base).stderr
    )
    assert "a-host-of-ours" not in engine("inspect", "paper:cpu").stdout
    assert "ezpz-build" not in engine("images").stdout
    assert "PASSED" in without_apptainer("test", "--image", "paper:cpu", "-np", 2).stdout

    code = ["python3", "-c", "import einops, ezpz, torch; print(torch.__version__)"]
    limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024", "--network=host"]
    by_hand = engine("run", "--rm", *limits, "paper:cpu", *code).stdout
    assert by_hand == f"{load_recipe('cpu').torch}\n"
    assert ezpz("launch", "--engine", "apptainer", "--image", "paper:cpu", *code).stdout == by_hand

    built, target = inspect("paper:cpu"), f"{registry}/lab/paper:v1"
    assert built["engine"] == name and "einops" in built["python_packages"]
    without_apptainer("image", "push", "paper:cpu", target)
    without_apptainer("image", "rm", "--force", "paper:cpu")
    assert "paper" not in engine("images").stdout
    without_apptainer("image", "pull", target, "--tag", "pulled:1")
    assert without_apptainer("launch", "--image", "pulled:1", *code).stdout == by_hand
    if name == "docker":  # Apptainer's conversion takes minutes, and is the same after either.
        ezpz("image", "pull", target, "--tag", "pulled:2", "--engine", "apptainer", **SLOW)
    for pulled in map(inspect, ["pulled:1", "pulled:2"][: 2 if name == "docker" else 1]):
        assert (pulled["vendor"], pulled["python_packages"]) == ("cpu", built["python_packages"])
    engine("system", "prune", "--all", "--force")


@pytest.mark.parametrize("subuids", ["", f"{TRAINEE}:300000:65536"])
def test_an_ordinary_user_builds_and_trains(base, place, subuids):
    os.chown(place, TRAINEE, TRAINEE)
    options = {"env": {"TESTCLUSTER_SUBUIDS": subuids, "TMPDIR": place}, **SLOW}
    run(*AS_USER, EZPZ, "image", "build", "cpu", "--base", base, **options)
    assert "PASSED" in run(*AS_USER, EZPZ, "test", "--image", "ezpz", "-np", 2, **options).stdout
    assert {file.lstat().st_uid for file in place.rglob("*")} == {TRAINEE}


def test_a_sites_fakeroot_reaches_every_step(base, place):
    """The real Apptainer, behind a stand-in for Polaris's rule that it needs the flag."""
    real = Path(find_engine("apptainer").program).resolve()
    write_program(
        place / "bin/apptainer",
        f"""case $1 in exec | build) echo "$1" >>{place}/steps
              case " $* " in *" --fakeroot "*) ;; *) echo "$*" >>{place}/refused; exit 255 ;; esac
            esac
            PATH={real.parent}:$PATH exec {real} "$@" """,
    )
    Path("site.toml").write_text('[container]\nflags = ["--fakeroot", "--bind", "/srv:/absent"]')
    os.chown(place, TRAINEE, TRAINEE)
    env = {"TESTCLUSTER_SUBUIDS": f"{TRAINEE}:300000:65536", "TMPDIR": place}
    path = f"PATH={place}/bin:{os.environ['PATH']}:{real.parent}"
    line = [EZPZ, "image", "build", "cpu", "--base", base]
    run(*AS_USER, "env", path, f"EZPZ_SITE={place}/site.toml", *line, env=env, **SLOW)
    assert {*Path("steps").read_text().split()} == {"exec", "build"}
    assert not Path("refused").exists()


@pytest.fixture
def site_base(base, place):
    """The files build inside the base, so it must hold this machine's CA and wheels."""
    root = place / "root"
    root.mkdir()
    run("tar", "-xf", base, "-C", root, "--exclude=./dev/*")
    settings = ["[global]"]
    if bundle := os.environ.get("PIP_CERT"):
        settings.append(f"cert = /{Path(shutil.copy(bundle, root / 'ca.pem')).name}")
    (root / "wheels").mkdir()
    for folder in os.environ.get("PIP_FIND_LINKS", "").split():
        for wheel in Path(folder).glob(f"torch-{load_recipe('cpu').torch}-*.whl"):
            shutil.copy(wheel, root / "wheels")
    (root / "etc/pip.conf").write_text("\n".join([*settings, "find-links = /wheels"]))
    run("tar", "-cf", place / "site.tar", "-C", root, ".")
    return root


FREEZE = ["-m", "pip", "freeze", "--all"]


def packages_of_ezpzs_own_build(store):
    env = {"EZPZ_HOME": store.home}
    return ezpz("launch", "--image", "ezpz:cpu", "python3", *FREEZE, env=env).stdout


def test_the_dockerfile_gives_the_same_packages(site_base, docker, store):
    docker("import", "site.tar", "site:1")
    flags = ["--network=host", "--build-arg=BASE=site:1", "--tag=by-hand:1"]
    run("docker", "build", "-f", "containers/cpu.Dockerfile", *flags, ".", cwd=ROOT, **SLOW)
    found = docker("run", "--rm", "--network=host", "by-hand:1", "python3", *FREEZE).stdout
    assert "torch==" in found and found == packages_of_ezpzs_own_build(store)
    docker("rmi", "by-hand:1", "site:1")


def test_the_definition_file_gives_the_same_packages(site_base, place, store):
    engine = find_engine("apptainer")
    env = {"PATH": f"{os.environ['PATH']}:{engine.program_dir}", "TMPDIR": place}
    run(engine.program, "build", "site.sif", site_base, env=env, **SLOW)
    os.chown(place, TRAINEE, TRAINEE)
    arguments = ["--build-arg=BOOTSTRAP=localimage", f"--build-arg=BASE={place}/site.sif"]
    flags = ["--fakeroot", "--mksquashfs-args=-comp zstd -Xcompression-level 1", *arguments]
    env["TESTCLUSTER_SUBUIDS"] = f"{TRAINEE}:300000:65536"
    line = [*AS_USER, engine.program, "build", *flags, place / "by-hand.sif", "containers/cpu.def"]
    run(*line, cwd=ROOT, env=env, **SLOW)
    found = ezpz("launch", "--image", "by-hand.sif", "python3", *FREEZE).stdout
    assert "torch==" in found and found == packages_of_ezpzs_own_build(store)


def first_steps(recipe, base, folder):
    """Run the steps that come before the wheels, and return the system's packages."""
    folder.mkdir()
    with find_engine("apptainer").open_builder(folder, None) as builder:
        builder.open_base_image(parse_base_image(str(base), Store()))
        for arguments in recipe.base_setup_steps:
            builder.run_step_as_root(arguments)
    return (folder / "root/var/lib/dpkg/status").read_text()


def test_the_rocm_recipe_up_to_its_wheels(base, place):
    assert "Package: libdrm-amdgpu1\n" in first_steps(load_recipe("rocm"), base, place / "builder")


def test_the_xpu_recipe_up_to_its_wheels_with_a_stand_in_for_intels_repository(base, place):
    need(shutil.which("gpg") and shutil.which("dpkg-scanpackages"), "gpg and dpkg-dev")
    recipe, address = load_recipe("xpu"), f"http://127.0.0.1:{(port := free_port())}"
    with pytest.raises(EzpzError, match="packaged for noble"):
        first_steps(recipe, base, place / "refused")

    (index := place / "dists/bookworm/lts/unified/binary-all").mkdir(parents=True)
    for name in recipe.system:
        Path(name, "DEBIAN").mkdir(parents=True)
        fields = "Version: 99\nArchitecture: all\nMaintainer: none\nDescription: a stand-in\n"
        Path(name, "DEBIAN/control").write_text(f"Package: {name}\n{fields}")
        run("dpkg-deb", "--build", name)
    (index / "Packages").write_text(packages := run("dpkg-scanpackages", ".").stdout)
    digest = hashlib.sha256(packages.encode()).hexdigest()
    Path("Release").write_text(
        "Codename: bookworm/lts\nArchitectures: all\nComponents: unified\n"
        f"SHA256:\n {digest} {len(packages)} unified/binary-all/Packages\n"
    )
    gpg = ["gpg", "--homedir", place, "--batch", "--passphrase", ""]
    run(*gpg, "--quick-generate-key", "stand-in", "ed25519")
    run(*gpg, "--armor", "--output", "key", "--export")
    run(*gpg, "--output", "dists/bookworm/lts/InRelease", "--clearsign", "Release")
    run("gpgconf", "--homedir", place, "--kill", "gpg-agent")
    source = {"apt_key": f"{address}/key", "apt_source": f"{address} bookworm/lts unified"}
    with serving(sys.executable, "-m", "http.server", "--bind", "127.0.0.1", str(port)):
        wait_for(lambda: is_listening(port))
        status = first_steps(recipe._replace(**source), base, place / "builder")
    assert status.count("Version: 99\n") == len(recipe.system)
