"""Every kind of base, from real engines and a real registry."""

import re
import tarfile

import pytest
from support import ezpz, run

from ezpz.engines import find_engine
from ezpz.images.bases import parse_base_image
from ezpz.images.layers import COMPRESSIONS, squashfs_flags
from ezpz.sif import write_sif
from ezpz.store import Store


@pytest.fixture(scope="module")
def tarball(shared, small_image):
    """A tiny root file system, with a device node as bootstrap tools leave them."""
    with tarfile.open(shared / "tiny.tar.gz", "w:gz") as archive:
        archive.add(small_image, ".")
        device = tarfile.TarInfo("./dev/null")
        device.type = tarfile.CHRTYPE
        archive.addfile(device)
    return shared / "tiny.tar.gz"


@pytest.fixture
def docker(docker, tarball):
    docker("import", tarball, "tiny:1")
    return docker


@pytest.fixture(params=["apptainer", "docker", "podman"])
def engine(request):
    if request.param != "apptainer":
        request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def open_base(engine, tmp_path):
    """Return a base's identity and digest, having changed it and seen the change stay."""

    def open_base(name):
        base = parse_base_image(str(name), Store())
        with find_engine(engine).open_builder(tmp_path, None) as builder:
            digest = builder.open_base_image(base.fetch(builder, engine))
            (builder.context / "recipe.sh").write_text('eval "$1"')
            builder.run_step_as_root(["echo changed >/etc/marker"])
            assert builder.run_recipe_step(["cat /etc/marker"])[-1] == "changed"
        return base.identity, digest

    return open_base


def test_a_root_file_system(open_base, tarball):
    assert re.fullmatch("sha256:[0-9a-f]{64}", open_base(tarball)[0])


def test_a_sif(open_base, small_image):
    open_base(f"{small_image}.sif")


def test_an_image_in_the_docker_daemon(open_base, docker):
    assert open_base("tiny:1")[0] == docker("inspect", "--format={{.Id}}", "tiny:1").stdout.strip()


def test_a_saved_docker_image(open_base, docker):
    docker("save", "--output", "saved.tar", "tiny:1")
    open_base("saved.tar")


def test_an_image_in_podman(open_base, tarball, podman):
    podman("import", tarball, "tiny:2")
    open_base("tiny:2")


def test_a_registry(open_base, engine, docker, registry):
    name = f"{registry}/tiny:1"
    docker("tag", "tiny:1", name)
    digest = re.search(r"digest: (\S+)", docker("push", name).stdout)[1]
    docker("rmi", name)
    assert open_base(name) == (f"docker://{name}", digest)

    line = ["image", "build", "cpu", "--engine", engine, "--base", f"{registry}/none:1"]
    assert "--base debootstrap" in ezpz(*line, status=1).stderr.splitlines()[-1]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_a_sif_that_ezpz_writes_is_valid_in_each_compression(compression, tarball, tmp_path):
    with (engine := find_engine("apptainer")).open_builder(tmp_path, None) as builder:
        builder.open_base_image(parse_base_image(str(tarball), Store()))
        squashfs = builder.pack_squashfs(squashfs_flags(compression), tmp_path / "layer")
        (builder.context / "more").mkdir()
        (builder.context / "more/added").write_text("appended")
        builder.add_to_squashfs(builder.context / "more", squashfs, ["-no-recovery"])
    write_sif(tmp_path / "a.sif", squashfs, {"format": 1})
    assert (
        f"Compression {compression}"
        in run(engine.require_squashfs_tool("unsquashfs"), "-s", squashfs).stdout
    )
    assert "Squashfs/*System" in run(engine.program, "sif", "list", "a.sif").stdout
    env = {"EZPZ_STAGE_DIR": tmp_path}
    assert ezpz("launch", "--image", "a.sif", "cat", "/added", env=env).stdout == "appended"
