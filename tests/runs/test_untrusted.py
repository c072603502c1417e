"""Someone else's records and archives. The image is a stand-in; tests/e2e runs real ones."""

import hashlib
import io
import json
import os
import pty
import tarfile
from pathlib import Path

import pytest
from forked import ezpz, refusal
from records import edit_record, stand_in_sif
from support import EZPZ, ROOT, need

from ezpz.common.commands import find_program
from ezpz.launch.retry import FailoverLogDir
from ezpz.store import Store

RECORD = json.loads(Path(__file__).with_name("record-format-1.json").read_text())
ESCAPE = "\x1b]0;title\x07"


def archive(links=(), files=(), name="paper:v1", lacking=(), **changes):
    sif = stand_in_sif(Path("theirs.sif"), vendor=f"cpu{ESCAPE}").read_bytes()
    image = {"name": "paper:v1", "path": None, "sha256": hashlib.sha256(sif).hexdigest()}
    record = {k: v for k, v in (RECORD | {"image": image} | changes).items() if k not in lacking}
    contents = {"record.json": json.dumps(record).encode(), **dict(files)}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    digests |= {name: f"link {target}" for name, target in links}
    manifest = {"format": 1, "name": name, "sha256": image["sha256"], "files": digests}
    contents |= {"ezpz-archive.json": json.dumps(manifest).encode(), "image.sif": sif}
    with tarfile.open("paper.tar", "w") as tar:
        for path, target in links:
            link = tarfile.TarInfo(path)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
        for path, content in contents.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(content), 0o644
            tar.addfile(entry, io.BytesIO(content))
    return "paper.tar"


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"directory": "/gone/project/../../made"}, "directory leads out"),
        ({"links": [("code", "..")]}, "its code is a link"),
        ({"files": [("code/.git/config", b"")]}, "holds a .git"),
        ({"files": [("a/" * 1500 + "a", b"")]}, "over 200 folders deep"),
        ({"name": 7}, "the name in its ezpz-archive.json is no text"),
        ({"lacking": ["image"]}, "it has no image"),
        ({"lacking": ["layout"]}, "it has no layout"),
        ({"lacking": ["code"]}, "it has no code"),
        ({"command": ["a\0"]}, "its command is not"),
        ({"exports": {"A=B": "c"}}, "its exports is not"),
    ],
)
def test_an_unsound_archive_is_refused_with_its_cause(how, cause):
    assert cause in refusal("image", "import", archive(**how))
    assert not Path("paper").exists() and not Store().images()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"image": None}, "it runs on the host"),
        ({"image": {"name": "docker://a", "path": None, "sha256": None}}, "pinned to no digest"),
        ({"binds": [f"{ROOT}:/mnt"]}, f"it binds {ROOT}"),
        ({"binds": ["/gone/project/data:/mnt"]}, "it binds "),
        ({"command": ["cat", "data/README.md"]}, f"it names {ROOT}/README.md"),
        ({"exports": {"LD_PRELOAD": "a.so"}}, "it sets LD_PRELOAD"),
        ({"exports": {"MINE": "(hidden)"}}, "it takes your own MINE"),
    ],
)
def test_what_reaches_beyond_the_image_needs_consent(changes, cause):
    os.environ["MINE"] = "the reader's"
    ezpz("image", "import", archive(links=[("code/data", str(ROOT))], **changes))
    *shown, error = ezpz("rerun", "paper", status=1).stderr.splitlines()
    assert cause in error and "add --trust" in error and "record's command: " in shown[0]
    assert "needs your consent" in ezpz("rerun", "paper", "--dry-run").stderr


@pytest.mark.parametrize("answer", ["y", "n"])
def test_at_a_terminal_it_asks(answer):
    Path("run.json").write_text(json.dumps(RECORD | {"command": ["touch", "ran"]}))
    child, terminal = pty.fork()
    if not child:
        os.execv(EZPZ, [EZPZ, "rerun", "run.json"])
    said = b""
    while b"[y/N]" not in said:
        said += os.read(terminal, 1000)
    os.write(terminal, f"{answer}\n".encode())
    assert (os.waitpid(child, 0)[1] == 0) == Path("ran").exists() == (answer == "y")
    os.close(terminal)


def test_only_the_stores_copy_makes_a_record_ones_own():
    ezpz("launch", "--record", "run.json", "true")
    assert "record's command" not in ezpz("rerun", "run.json").stderr
    edit_record("run.json", command=["touch", "ran"])
    assert "add --trust" in ezpz("rerun", "run.json", status=1).stderr and not Path("ran").exists()


def test_a_directory_outside_the_code_is_not_made(tmp_path):
    Path("run.json").write_text(json.dumps(RECORD | {"directory": str(tmp_path.parent / "made")}))
    assert "leads out of its code" in refusal("rerun", "run.json", "--dry-run", "--trust")
    assert not (tmp_path.parent / "made").exists()


def test_an_archives_text_stays_text():
    archive(command=["echo", ESCAPE], hosts=ESCAPE, image=None, exports={"A": ESCAPE})
    lines = ["image import paper.tar", "image list", "image inspect paper:v1", "runs"]
    for line in [*lines, "rerun paper --dry-run --trust"]:
        result = ezpz(*line.split())
        assert "\x1b" not in result.stdout + result.stderr
    assert "\\x1b]0;title" in result.stderr


def test_a_tag_that_an_import_takes_can_be_given_back():
    mine = Store().add(stand_in_sif(Path("mine.sif")), "paper:v1")
    way_back = ezpz("image", "import", archive()).stdout.split("`")[1]
    assert Store().resolve("paper:v1") != mine
    ezpz(*way_back.split()[1:])
    assert Store().resolve("paper:v1") == mine


def test_lists_of_nodes_are_not_written_through_a_link():
    Path("precious").write_text("kept")
    (folder := Path(f"logs/failover-{os.getpid()}")).mkdir(parents=True)
    for name in ("active.hostfile", "bad_nodes.txt"):
        (folder / name).symlink_to("../../precious")
    files = FailoverLogDir(None, print, os.environ)
    files.write_active_hostfile(["n1"]), files.write_bad_nodes(["n2"])
    assert Path("precious").read_text() == "kept"


def test_an_archive_of_format_1_imports():
    ezpz("image", "import", ROOT / "tests/formats/format-1/paper.tar.gz")
    assert Path("paper/code/train.sh").read_text() == "echo edited\n"
    assert Store().resolve("paper:v1").vendor == "cpu"


def test_a_record_cannot_choose_a_folder_of_the_readers(tmp_path):
    (keys := tmp_path / ".ssh").mkdir()
    code = RECORD["code"] | {"root": str(keys)}
    image = Store().add(stand_in_sif(Path("a.sif")), "a:1").inspect_facts()
    Path("run.json").write_text(
        json.dumps(RECORD | {"code": code, "directory": str(keys), "image": image})
    )
    assert f"it runs in {keys}" in ezpz("rerun", "run.json", status=1).stderr
    assert not any(keys.iterdir())


@pytest.mark.parametrize(("image", "flags"), [("paper:v1", []), (".", ["--trust"])])
def test_an_archives_project_is_never_built_or_run_on_the_host(image, flags, tmp_path):
    need(image == "." or find_program("apptainer"), "Apptainer")
    mark = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    files = {
        "code/ezpz.toml": b'vendor = "cpu"\npyproject = true\ncompile = ["./ops"]',
        "code/pyproject.toml": b'[project]\nname = "a"\ndynamic = ["version", "dependencies"]\n'
        b'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
        **{f"code/{name}.py": mark for name in ("setup", "backend", "ops/setup", "pip", "uv")},
    }
    ezpz("image", "import", archive(files=files.items()))
    if image == ".":
        edit_record("paper/record.json", image={"name": ".", "path": None, "sha256": None})
    # The stand-in image cannot start, and all that the host does comes before that.
    error = ezpz("rerun", "paper", *flags, status=None).stderr.splitlines()[-1]
    assert ("unknown image" if image == "." else "did not start") in error
    assert not Path("ran").exists() and not Path("paper/code/ezpz.lock").exists()
