"""Pinning, checking and sharing real images."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from support import EZPZ, ezpz, need, refusal, run

from ezpz.engines import find_engine
from ezpz.store import Store

TRAIN = """
import ezpz, torch
from model import make_model
rank = ezpz.setup_torch(seed=7)
model = ezpz.wrap_model(make_model(), dtype="fp32")
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(20):
    batch = torch.randn(16, 8)
    loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
    loss.backward(), optimizer.step(), optimizer.zero_grad()
    print("loss", rank, step, loss.item().hex())
ezpz.cleanup()
"""
MODEL = """
from torch import nn
def make_model():
    return nn.Sequential(nn.Linear(8, 9), nn.{}(), nn.Linear(9, 1))
"""


@pytest.mark.heavy
def test_a_reader_gets_the_same_losses_from_the_archive_alone(image, tmp_path):
    os.environ.update(EZPZ_HOME=str(tmp_path / "home"), EZPZ_STAGE_DIR=str(tmp_path / "stage"))
    Store().add(Path(shutil.copy(image["path"], "copy.sif")), "paper:v1")
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(TRAIN)
    (project / "model.py").write_text(MODEL.format("ReLU"))
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ("init", "add .", "commit -m first"):
        run(*git, *command.split())
    (project / "model.py").write_text(MODEL.format("Tanh"))

    def losses(*line, cwd):
        return sorted(row for row in ezpz(*line, cwd=cwd).stdout.splitlines() if row[:4] == "loss")

    pinned = ["--image", f"paper:v1@sha256:{image['sha256']}", "--record", "run.json", "-np", 2]
    first = losses("launch", *pinned, "python3", project / "train.py", cwd=project)
    ezpz("image", "export", "--record", "run.json", "-o", tmp_path / "paper.tar", cwd=project)
    assert "1 run record cannot be rerun" in ezpz("image", "rm", "paper:v1", status=1).stderr
    for folder in ("home", "stage", "project"):
        shutil.rmtree(folder)

    (reader := tmp_path / "reader").mkdir()
    assert "paper:v1 imported" in ezpz("image", "import", "../paper.tar", cwd=reader).stdout
    assert losses("rerun", "paper", cwd=reader) == first and len({*first}) == 40
    for name in "ab":
        (reader / name).write_text(name)
    extra = ["--bind", "a:/mnt/a,b:/mnt/b", "-np", 1, "--", "cat", "/mnt/a", "/mnt/b"]
    assert ezpz("rerun", "paper", *extra, cwd=reader).stdout.strip() == "ab"
    (reader / "paper/code/model.py").write_text("")
    assert "code/model.py has been edited" in ezpz("rerun", "paper", "--dry-run", cwd=reader).stderr
    for name in ("home", "stage"):
        shutil.rmtree(name)
    Path("paper.tar").unlink()


@pytest.fixture
def small(small_image):
    return Store().add(Path(shutil.copy(f"{small_image}.sif", "copy.sif")), "small:1")


def digests(reference):
    facts = json.loads(ezpz("image", "inspect", reference, "--json").stdout)
    return facts["sha256"], facts["content_digest"]


def test_the_content_digest_follows_the_files_alone(small, small_image):
    engine = find_engine("apptainer")

    def build(name, change):
        change(Path(shutil.copytree(small_image, name)))
        path = {"PATH": f"{os.environ['PATH']}:{engine.program_dir}"}
        run(engine.program, "build", f"{name}.sif", name, env=path)
        return digests(f"{name}.sif")

    def flip_a_byte(root):
        data = bytearray((root / "bin/cat").read_bytes())
        data[-1] ^= 1
        (root / "bin/cat").write_bytes(data)

    sha256, content = digests("small:1")
    later = build("later", lambda root: os.utime(root / "bin/cat", (1, 1)))
    assert later[0] != sha256 and later[1] == content
    assert "the same" in ezpz("image", "diff", "small:1", "later.sif").stdout
    others = [
        build("byte", flip_a_byte),
        build("mode", lambda root: (root / "bin/id").chmod(0o700)),
    ]
    assert len({content, *(digest for _, digest in others)}) == 3
    result = ezpz("image", "diff", "small:1", "byte.sif", status=1)
    assert result.stdout == "changed /bin/cat\n1 paths differ\n"

    ezpz("image", "verify", "small:1", "--content-digest", content)
    assert "not " + content in refusal("image", "verify", "byte.sif", "--content-digest", content)
    with small.path.open("r+b") as file:
        file.write(b"x")
    assert "has the SHA-256" in refusal("image", "verify", "small:1")


def test_a_pin_that_does_not_match_is_refused(small, tmp_path):
    pinned = f"small:1@sha256:{small.sha256}"
    Path("other.sif").write_bytes(small.path.read_bytes() + b"\0")
    Store().add(Path("other.sif"), "small:1")
    assert "is still in the store" in refusal("launch", "--image", pinned, "true")
    assert "the store lacks" in refusal("launch", "--image", f"ezpz@sha256:{'0' * 64}", "true")
    line = [
        "launch",
        "--image",
        f"small@sha256:{small.sha256[:12]}",
        "sh",
        "-c",
        "echo $EZPZ_IMAGE_SHA256",
    ]
    assert ezpz(*line, env={"EZPZ_STAGE_DIR": tmp_path}).stdout == f"{small.sha256}\n"


@pytest.mark.parametrize("damage", ["cut", "image", "readme", "other"])
def test_a_damaged_archive_leaves_the_store_as_it_was(small, tmp_path, damage):
    ezpz("image", "export", "small:1")
    data = (archive := Path("small-1.tar")).read_bytes()
    if damage == "other":
        with tarfile.open(archive, "w") as other:
            other.add(small.path, "image.sif")
    else:
        old = {"cut": data[len(data) // 2 :], "image": b"hsqs", "readme": b"This archive"}[damage]
        archive.write_bytes(data.replace(old, b"" if damage == "cut" else old.upper(), 1))
    env = {"EZPZ_HOME": tmp_path / "readers"}
    assert "download or export it again" in refusal("image", "import", archive, env=env)
    assert not [file for file in (tmp_path / "readers").rglob("*") if file.is_file()]


def test_a_full_disk_stops_an_import_and_an_export(small):
    need(os.getuid() == 0, "root, to mount")
    ezpz("image", "export", "small:1")
    Path("full").mkdir()
    script = 'mount -t tmpfs -o size=64k tmpfs full && "$@" 2>&1; find full -type f'
    before = ["unshare", "--mount", "sh", "-c", script, "sh", "env"]
    ours = [EZPZ, "image"]
    for line in (
        ["EZPZ_HOME=full", *ours, "import", "small-1.tar"],
        [*ours, "export", "small:1", "-o", "full/a.tar"],
    ):
        (error,) = run(*before, *line).stdout.splitlines()
        assert "MB free; clear it" in error


def test_an_image_is_unpacked_and_fetched_on_the_sites_disk(small, registry, tmp_path):
    ezpz("image", "push", "small:1", target := f"oras://{registry}/lab/small:1")
    lines = ["image verify small:1", f"image pull {target} --tag other:1"]
    for number, line in enumerate([*lines, f"launch --dry-run --image {target} true"]):
        (disk := tmp_path / f"disk{number}").mkdir()
        Path("site.toml").write_text(f'[storage]\nlocal = "{disk}"')
        ezpz(*line.split(), env={"EZPZ_SITE": "site.toml"})
        assert [file.name for file in disk.glob("*/**/*")] == ["builds"]


def through_a_registry(registry, name, sha256, tmp_path):
    ezpz("image", "push", name, target := f"{registry}/lab/paper:v1")
    env = {"EZPZ_HOME": tmp_path / "readers", "EZPZ_STAGE_DIR": tmp_path}
    ezpz("image", "pull", target, "--tag", "paper:v1", env=env)
    pinned = ["--image", f"paper:v1@sha256:{sha256}"]
    assert ezpz("launch", *pinned, "echo", "ran", env=env).stdout == "ran\n"
    assert "cannot fetch" in refusal("image", "pull", f"{registry}/lab/none:v1", env=env)


def test_push_and_pull(small, registry, tmp_path):
    through_a_registry(registry, "small:1", small.sha256, tmp_path)


@pytest.mark.heavy
def test_push_and_pull_of_the_cpu_image(image, registry, tmp_path):
    through_a_registry(registry, "ezpz:cpu", image["sha256"], tmp_path)
