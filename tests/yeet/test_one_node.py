"""Sources and destinations, through the real command on this machine."""

import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ezpz, refusal, run, write_program

from ezpz.common.errors import EzpzError
from ezpz.common.files import work_folder
from ezpz.control.remote_calls import HostGroup
from ezpz.yeet import destination
from ezpz.yeet.broadcast import broadcast_to_hosts
from ezpz.yeet.sources import prepare_image_copy, prepare_path_copy

pytestmark = pytest.mark.slow

DATA = os.urandom(1_000_003)
DIGEST = hashlib.sha256(DATA).hexdigest()
HERE = HostGroup(["localhost"], "localhost", print)


def yeet(*arguments, **options):
    return json.loads(ezpz("yeet", "--json", *arguments, **options).stdout)


def test_a_file_is_sent_again_only_if_either_side_changed():
    write_program(Path("tool"), "echo 1")
    assert [bool(yeet("tool", "--dst", "node")["warm"]) for _ in range(2)] == [False, True]
    assert run("node/tool").stdout == "1\n"
    os.truncate("node/tool", 3)
    assert not yeet("tool", "--dst", "node")["warm"]
    write_program(Path("tool"), "echo 2")
    assert not yeet("--src", "tool", "--dst", "node")["warm"]
    assert run("node/tool").stdout == "2\n"


def contents(root):
    def describe(path):
        if path.is_symlink():
            return str(path.readlink())
        return path.stat().st_mode, path.is_file() and path.read_bytes()

    return {str(path.relative_to(root)): describe(path) for path in Path(root).rglob("*")}


@pytest.fixture
def tree():
    deep = Path("tree", "a b", "é" * 100, "deep")
    deep.mkdir(parents=True)
    (deep / "large").write_bytes(DATA)
    Path("tree/empty").touch(0o600)
    Path("tree/folder").mkdir(0o550)
    Path("tree/link").symlink_to("a b/../nowhere")
    write_program(Path("tree/run"), "true")
    return contents("tree")


@pytest.mark.parametrize("how", ["folder", "--compress", "archive"])
def test_a_folder_becomes_the_destination_with_its_modes_and_links(tree, how):
    run("tar", "-czf", "tree.tar.gz", "tree")
    words = {"folder": ["tree"], "--compress": ["tree", how], "archive": ["tree.tar.gz"]}[how]
    yeet(*words, "--dst", "node/copy")
    assert contents("node/copy") == tree
    assert yeet(*words, "--dst", "node/copy", "--verify")["warm"]
    for name, remove in (("run", Path.unlink), ("folder", Path.rmdir)):
        remove(Path("node/copy", name))
        assert not yeet(*words, "--dst", "node/copy")["warm"] and contents("node/copy") == tree


@pytest.mark.parametrize("flags", [[], ["--compress"]])
def test_a_model_in_hugging_faces_cache_arrives_with_its_files(flags):
    for folder in ("blobs/ab", "model/blobs", "model/snapshots/1/vae"):
        Path("hub", folder).mkdir(parents=True)
    Path("hub/blobs/ab/shared").write_bytes(DATA)
    Path("hub/model/blobs/large").symlink_to("../../blobs/ab/shared")
    Path("hub/model/blobs/small").write_text("{}")
    Path("hub/model/snapshots/1/config.json").symlink_to("../../blobs/small")
    Path("hub/model/snapshots/1/vae/weights").symlink_to("../../../blobs/large")
    for warm in (False, True):
        result = yeet("hub/model/snapshots/1", "--dst", "node/model", *flags)
        assert result["bytes"] > len(DATA) and bool(result["warm"]) == warm
    run("tar", "-czf", "model.tar.gz", "-C", "hub/model/snapshots", "1")
    shutil.rmtree("hub")
    assert Path("node/model/vae/weights").read_bytes() == DATA
    assert Path("node/model/config.json").read_text() == "{}"
    error = ezpz("yeet", "model.tar.gz", "--dst", "node/packed", status=1).stderr
    assert "tar --dereference" in error and not Path("node/packed").exists()


def test_each_kind_of_link_out_of_a_folder(tmp_path):
    for name in ("tree/own", "outside/file", "outside/near/a", "outside/far/b"):
        write_program(Path(name), name)
    links = {
        "tree/file": tmp_path / "outside/file",
        "tree/near": "../outside/near",
        "tree/far": tmp_path / "outside/far",
        "tree/round": "../tree/own",
        "tree/shell": "/bin/sh",
        "tree/up": "..",
        "outside/near/again": "../near",
        "outside/near/back": "../../tree/own",
        "outside/near/beside": "../file",
    }
    for name, target in links.items():
        Path(name).symlink_to(target)
    assert "far stays a link" in ezpz("yeet", "tree", "--dst", "node/copy").stderr
    copied = contents("node/copy")
    assert {name: one for name, one in copied.items() if isinstance(one, str)} == {
        "far": str(tmp_path / "outside/far"),
        "round": "own",
        "shell": "/bin/sh",
        "up": str(tmp_path),
        "near/again": ".",
        "near/back": "../own",
    }
    outside = contents("outside")
    assert copied["file"] == copied["near/beside"] == outside["file"]
    assert copied["near/a"] == outside["near/a"]
    yeet("tree", "--dst", "node/copy", "--follow-links")
    assert contents("node/copy")["far/b"] == outside["far/b"]

    with prepare_path_copy(Path("tree"), Path("node/other"), False, False) as request:
        shutil.rmtree("outside/far")  # As on a node that does not mount it.
        assert "which this node lacks" in broadcast_to_hosts(*request, HERE).failed["localhost"]


def test_an_archive_that_is_older_than_its_environment_is_refused(tmp_path):
    write_program(Path("venv/bin/tool"), "")
    env = {"VIRTUAL_ENV": tmp_path / "venv"}
    archive = ezpz("tar-env", env=env).stdout
    write_program(Path("venv/a.pyc"), "")
    assert ezpz("tar-env", env=env).stdout == archive
    write_program(Path("venv/bin/new"), "")
    assert "older than the environment's bin/new" in refusal("tar-env", env=env)


@pytest.mark.parametrize("source", ["tree", "tree/run"])
def test_verify_finds_damage_that_size_and_times_hide(tree, source, monkeypatch):
    # Stands in for a disk that changes bytes by itself.
    monkeypatch.setattr("ezpz.yeet.destination._times", lambda path: [])

    def is_warm(verify):
        with prepare_path_copy(Path(source), Path("node/copy"), False, verify) as request:
            return broadcast_to_hosts(*request, HERE).final_reports["localhost"].was_warm

    assert not is_warm(False)
    Path("node/copy/run").write_text("damaged")
    assert [is_warm(False), is_warm(True), is_warm(True)] == [True, False, True]
    assert Path("node/copy/run").read_bytes() == Path("tree/run").read_bytes()


def test_a_folder_that_is_not_ezpzs_is_never_replaced(tree):
    write_program(Path("node/copy/precious"), "")
    result = ezpz("yeet", "tree", "--dst", "node/copy", status=1)
    assert "ezpz did not put it there" in result.stderr and Path("node/copy/precious").exists()
    yeet("tree", "--dst", "node/ours")
    Path("node/ours/folder").chmod(0o750)
    write_program(Path("node/ours/folder/results"), "")
    Path("tree/empty").touch()
    assert "results would be lost" in ezpz("yeet", "tree", "--dst", "node/ours", status=1).stderr
    Path("alias").symlink_to("node")
    assert "one inside the other" in refusal("yeet", "node/ours/folder", "--dst", "alias/ours")
    assert yeet("tree", "--dst", "tree")["warm"] and contents("tree") == tree


@pytest.mark.parametrize("packed", [False, True])
def test_a_venv_runs_from_its_copy(tmp_path, packed):
    run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    (venv / "bin/where").write_text(f"#!{venv}/bin/python3\nimport sys\nprint(sys.prefix)\n")
    (venv / "bin/where").chmod(0o755)
    (venv / "bin/alias").symlink_to(venv / "bin/where")
    env, copy = {"VIRTUAL_ENV": venv}, tmp_path / "node/my env"
    source = ezpz("tar-env", env=env).stdout.split() if packed else []
    result = ezpz("yeet", *source, "--dst", copy, env=env)
    is_on_every_node = (venv / "bin/python").resolve().is_relative_to("/usr")
    assert ("Python stays at" in result.stderr) == (not packed and not is_on_every_node)
    shutil.rmtree(venv)
    script = f'. "{copy}/bin/activate"; where; "$VIRTUAL_ENV/bin/alias"'
    assert run("bash", "-c", script).stdout == f"{copy}\n" * 2


@pytest.mark.parametrize(
    "entries",
    [
        [("../../../outside", tarfile.REGTYPE, "")],
        [("{outside}", tarfile.REGTYPE, "")],
        [("door", tarfile.SYMTYPE, "{folder}"), ("door/outside", tarfile.REGTYPE, "")],
        [("door", tarfile.SYMTYPE, "{outside}"), ("twin", tarfile.LNKTYPE, "door")],
    ],
)
def test_an_archive_cannot_write_outside_its_destination(tmp_path, entries):
    places = {"folder": tmp_path, "outside": tmp_path / "outside"}
    with tarfile.open("bad.tar.gz", "w:gz") as archive:
        for name, kind, target in entries:
            entry = tarfile.TarInfo(name.format(**places))
            entry.type, entry.linkname = kind, target.format(**places)
            archive.addfile(entry, io.BytesIO())
    assert "leads out" in ezpz("yeet", "bad.tar.gz", "--dst", "node/copy", status=1).stderr
    assert not list(tmp_path.rglob("outside")) and not Path("node/copy").exists()


@pytest.mark.parametrize("rest", [slice(0), slice(500_001, None)])
def test_an_archive_that_is_cut_short_or_changed_never_appears(tree, rest):
    run("tar", "-czf", "tree.tgz", "tree")
    data = Path("tree.tgz").read_bytes()
    Path("tree.tgz").write_bytes(data[:500_000] + bytes([data[500_000] ^ 1]) + data[rest])
    assert "damaged" in ezpz("yeet", "tree.tgz", "--dst", "node/copy", status=1).stderr
    assert not Path("node/copy").exists()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("lost", 1, "no file or folder"),
        ("ezpz:cpu", 1, "unknown image"),
        (". --dst inner", 1, "one inside the other"),
        (". --dst /tmp", 1, "would replace /tmp itself"),
        (". --via pigeon", 2, "use tcp or mpi"),
        (". --min-success-nodes 2", 1, "exceeds the 1 hosts"),
        (". --min-success-nodes 1 --min-success-fraction 1", 2, "exclude each other"),
    ],
)
def test_bad_input(line, status, message):
    assert message in refusal("yeet", *line.split(), status=status)


def stage(tmp_path, digest=DIGEST):
    if not Path("image").exists():
        Path("image").write_bytes(DATA)
    request = prepare_image_copy(Path("image"), digest, tmp_path / "cache", str(tmp_path / "node"))
    return broadcast_to_hosts(*request, HERE), request[0]


def test_jobs_that_stage_an_image_at_once_copy_it_once(tmp_path):
    Path("image").write_bytes(DATA)
    with ThreadPoolExecutor(4) as pool:
        sources = [source for _, source in pool.map(stage, [tmp_path] * 4)]
    assert sorted(source.bytes_read for source in sources) == [0, 0, 0, len(DATA)]
    staged = destination.staged_path(str(tmp_path / "node"), DIGEST)
    assert staged.read_bytes() == DATA and staged.parents[1].stat().st_mode & 0o777 == 0o700


def test_an_image_that_no_longer_matches_its_digest_never_appears(tmp_path):
    stage(tmp_path)
    shutil.rmtree("node")
    Path("image").write_bytes(DATA[:-1] + bytes([DATA[-1] ^ 1]))
    for digest in (DIGEST, "0" * 64):  # With a manifest, and without.
        with pytest.raises(EzpzError, match="no longer matches its digest"):
            stage(tmp_path, digest)
        assert not destination.staged_path(str(tmp_path / "node"), digest).exists()


def test_a_link_in_place_of_the_cache_is_not_followed(tmp_path):
    Path("node").mkdir()
    Path(f"node/ezpz-{os.getuid()}").symlink_to(tmp_path)
    assert not stage(tmp_path)[0].failed and not Path("images").exists()
    assert Path(f"node/ezpz-{os.getuid()}-1/images/{DIGEST}.sif").exists()


def test_cleaning_and_eviction_spare_an_image_in_use(tmp_path):
    stage(tmp_path)
    os.environ["EZPZ_STAGE_DIR"] = str(tmp_path / "node")
    staged = destination.staged_path(str(tmp_path / "node"), DIGEST)
    assert "ready" in ezpz("yeet", "--status").stdout
    assert (
        destination.list_or_evict_images(staged.parent, until_free=1 << 60)[0]["state"] == "ready"
    )
    os.utime(destination.broadcast_state_folder(staged), (0, 0))
    with destination.lock_staged_image(staged):
        assert "in use" in ezpz("yeet", "--clean").stdout
        assert (
            destination.list_or_evict_images(staged.parent, until_free=1 << 60)[0]["state"]
            == "in use"
        )
    assert destination.list_or_evict_images(staged.parent, until_free=1)[0]["state"] == "ready"
    assert (
        destination.list_or_evict_images(staged.parent, until_free=1 << 60)[0]["state"] == "removed"
    )
    stage(tmp_path)
    assert "removed" in ezpz("yeet", "--clean").stdout and not staged.exists()


def test_cleaning_needs_no_stamps_and_takes_what_a_killed_import_left(tmp_path):
    stage(tmp_path)
    os.environ["EZPZ_STAGE_DIR"] = str(tmp_path / "node")
    staged = destination.staged_path(str(tmp_path / "node"), DIGEST)
    shutil.rmtree(destination.broadcast_state_folder(staged).parent)
    with work_folder("imports", parent=tmp_path / "node") as running:
        (left := running.with_name("killed") / "root").mkdir(parents=True)
        assert "removed" in ezpz("yeet", "--clean").stdout
        assert running.exists() and not left.parent.exists() and not staged.exists()
