"""What goes into an archive, and what stops it. The image is a stand-in."""

import json
import os
import re
import shutil
import stat
import sys
import tarfile
from pathlib import Path

import pytest
from forked import ezpz, refusal
from records import GIT, commit, edit_record, record_in_image, write
from support import ROOT, run

from ezpz.common.commands import run_git, split_git_names
from ezpz.common.errors import EzpzError
from ezpz.project.freeze import choose_files_to_freeze
from ezpz.runs import secret_scan
from ezpz.runs.inputs import capture_git_state
from ezpz.runs.rerun import RecordedRun

pytestmark = pytest.mark.usefixtures("project")

MADE_UP = "zq7w" * 5
EXPORT = ["image", "export", "--record", "../run.json", "-o", "../paper.tar"]


def export(*flags, **options):
    """Return what was said, and the archive's files."""
    result = ezpz(*EXPORT, *flags, **options)
    with tarfile.open("../paper.tar") as archive:
        files = {one.name: archive.extractfile(one).read() for one in archive if one.isfile()}
    Path("../paper.tar").unlink()
    return result.stdout + result.stderr, files


def code_in(files):
    return sorted(name.removeprefix("code/") for name in files if name.startswith("code/"))


def test_private_files_stay_out_of_the_record_and_the_archive():
    commit({"train.sh": "true", "site.yaml": "user:"})
    write({"new.py": "", "sa.json": MADE_UP, "vault/notes.py": MADE_UP})
    write({"mine.yaml": MADE_UP, "site.yaml": f"user: {MADE_UP}"}, mode=0o600)
    Path("vault").chmod(0o700)
    record_in_image("sh", "train.sh", "--credentials", "sa.json")
    (kept,) = Path(os.environ["EZPZ_HOME"], "runs").iterdir()
    assert {stat.S_IMODE(file.stat().st_mode) for file in (kept, Path("../run.json"))} == {0o600}
    assert MADE_UP not in kept.read_text()
    said, files = export("--with-inputs")
    assert code_in(files) == ["new.py", "train.sh"] and "  code/new.py\n" in said
    assert "without mine.yaml, sa.json, site.yaml, vault/notes.py, which you keep private" in said
    assert export("--allow", "mine.yaml")[1]["code/mine.yaml"] == MADE_UP.encode()


def test_under_umask_077_no_file_is_more_private_than_another(project):
    write({"train.py": "", "model.py": ""}, mode=0o600)
    assert [*capture_git_state(project, ["train.py"], os.environ)["changes"]["files"]] == [
        "model.py",
        "train.py",
    ]


def test_a_home_that_is_a_repository_is_not_the_project(project):
    os.environ["HOME"] = str(project)
    commit({".bashrc": ""})
    write({".config/tool.toml": "", "paper/train.py": ""})
    code = capture_git_state(project / "paper", ["python3", "train.py"], os.environ)
    assert (code["commit"], [*code["changes"]["files"]]) == (None, ["train.py"])


def test_a_likely_secret_is_named_by_file_and_line():
    shaped = "hf_" + "aB" * 17
    commit({"train.sh": "true\n", ".env": "A=b", "old.py": f"\n\nlogin('{shaped}')\n", "ok.py": ""})
    write({"train.sh": f"true\n# {MADE_UP}\n", "old.py": "\n"})
    record_in_image("sh", "train.sh", env=(env := {"MY_TOKEN": MADE_UP}))
    assert MADE_UP not in Path("../run.json").read_text()
    error = refusal(*EXPORT, env=env)
    assert all(place in error for place in (".env:1 (", "old.py:3 (", "train.sh:2 ("))
    assert MADE_UP not in error and shaped not in error and not Path("../paper.tar").exists()
    # From another shell too, where the value is not known.
    assert "train.sh:2 (" in refusal(*EXPORT)
    assert "evn is no file of this run" in refusal(*EXPORT, "--leave-out", "evn")

    write({"train.sh": "true\n"})
    assert "unless you have removed it" in refusal(*EXPORT)
    said, files = export("--leave-out", ".env", "--allow", "./old.py", "--allow", "*.sh")
    assert b"train.sh as it ran: a secret was taken out" in files["README.txt"]
    assert code_in(files) == ["ok.py", "old.py", "train.sh"] and "packed as it is now" in said
    assert not any(
        secret.encode() in text for secret in (MADE_UP, shaped) for text in files.values()
    )


def test_a_record_of_format_1_is_searched_and_hidden_too():
    commit({"a.yaml": f"x: 1\napi_key: {MADE_UP}\n"})
    write({"a.yaml": "x: 1\n"})
    write({"mine.py": MADE_UP}, mode=0o600)
    record_in_image("true")
    old = json.loads(Path(__file__).with_name("record-format-1.json").read_text())
    new = edit_record("../run.json")
    files = {"mine.py": {"text": MADE_UP, "is_executable": False}}
    changes = {"patch": run("git", "diff").stdout, "files": files}
    old["code"] = {"root": new["directory"], "commit": new["code"]["commit"], "changes": changes}
    old |= {"image": new["image"], "command": ["a", f"+wandb.key={MADE_UP}x"]}
    Path("../run.json").write_text(json.dumps(old | {"exports": {"GH_PAT": f"{MADE_UP}y"}}))
    assert "a.yaml:2 (" in refusal(*EXPORT)
    said, files = export("--allow", "a.yaml")
    assert "without mine.py" in said and not any(
        MADE_UP.encode() in text for text in files.values()
    )


@pytest.mark.parametrize(
    "text",
    [
        "ghp_" + "a1" * 18,
        "AKIA" + "A2" * 8,
        "-----BEGIN OPENSSH " + "PRIVATE KEY-----",
        "xoxb" + "-1234-5678-abc123",
        f"é {MADE_UP}",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_shapes_and_values_are_found_in_any_encoding(text, encoding):
    assert (
        secret_scan.find_secret(f"one\r\n{text}\r\n".encode(encoding), "notes", [MADE_UP]).line == 2
    )


@pytest.mark.parametrize("kind", ["zip", "gztar", "bztar", "xztar"])
def test_compressed_files_are_searched(kind):
    for text, is_found in (("lr: 1\n" * 99, False), (f"\napi_key: {MADE_UP}\n" * 99, True)):
        write({"settings/a.yaml": text})
        file = Path(shutil.make_archive("packed", kind, "settings"))
        assert bool(secret_scan.find_secret_in_file(file, file.name, [])) == is_found
    os.truncate(file, 20)
    assert not secret_scan.find_secret_in_file(file, file.name, [])


def test_a_known_value_is_found_anywhere_in_a_large_file(monkeypatch):
    monkeypatch.setattr(secret_scan, "_BLOCK_BYTES", 10_000)
    for lines in (999, 1000, 1999, 3500):
        Path("rows").write_text("123456789\n" * lines + f"{MADE_UP}\n" * 2)
        assert secret_scan.find_secret_in_file(Path("rows"), "rows", [MADE_UP]).line == lines + 1


@pytest.mark.slow
def test_this_repository_holds_no_likely_secret():
    """So a run of one of its examples exports with no refusal."""
    names = [
        name for name in split_git_names(run_git(ROOT, "ls-files", "-z")) if (ROOT / name).is_file()
    ]
    found = {
        name: one
        for name in names
        if (one := secret_scan.find_secret_in_file(ROOT / name, name, []))
    }
    assert len(names) > 100 and not found


def test_inputs_are_named_for_the_reader_or_packed(project, tmp_path):
    write({"../elsewhere/rows.csv": "1", "../linked/a.txt": "2", "chat.jinja": "3"})
    Path("data").symlink_to(tmp_path / "linked")
    write({"train.sh": "true"})
    run("git", "init")
    run("git", "add", "data")
    commit({"train.sh": "true"})
    record_in_image("sh", "train.sh", f"--rows={tmp_path}/elsewhere/rows.csv", "data/a.txt")
    said, files = export()
    assert f"must fetch {tmp_path}/elsewhere/rows.csv, data/a.txt, which the command names" in said
    assert "- chat.jinja: exported without --with-inputs\n" in files["README.txt"].decode()
    said, files = export("--with-inputs")
    assert code_in(files) == ["chat.jinja", "data/a.txt", "train.sh"] and "fetch" not in said
    assert files[f"inputs{tmp_path}/elsewhere/rows.csv"] == b"1"
    write({"chat.jinja": "4"})
    assert "chat.jinja has changed since the run" in refusal(*EXPORT, "--with-inputs")


def test_data_results_and_private_files_beside_the_code(tmp_path):
    commit({"train.sh": "date +%N >model.pt"})
    write({"alpaca.json": "[]" + " " * (2 << 20), "lib/logs/__init__.py": "", "logs/a.py": ""})
    write({"model.pt": "", "../data/rows": ""})
    write({"../data/token": MADE_UP}, mode=0o600)
    record_in_image("sh", "train.sh", "alpaca.json", "--save", "model.pt", tmp_path / "data")
    assert code_in(export()[1]) == ["lib/logs/__init__.py", "train.sh"]
    said, files = export("--with-inputs")
    assert code_in(files) == ["alpaca.json", "lib/logs/__init__.py", "train.sh"]
    assert [Path(name).name for name in files if name.startswith("inputs")] == ["rows"]
    assert "data/token, which you keep private" in said


def test_a_frozen_image_goes_without_what_git_ignores(project):
    commit(
        {".gitignore": "*.local\nsecrets.yaml\n*.pem\n_version.py\nassets/", "lib/__init__.py": ""}
    )
    ignored = ["lib/.env.local", "lib/assets/a.json", "lib/secrets.yaml", "lib/server.pem"]
    write(dict.fromkeys([*ignored, "lib/_version.py", "lib/new.json"], ""))
    files, left_out = choose_files_to_freeze(project, [])
    assert sorted(map(str, files)) == ["lib/__init__.py", "lib/_version.py", "lib/new.json"]
    assert left_out == ignored
    assert choose_files_to_freeze(project, ["lib/assets", "*.pem"]).left_out == ignored[::2]
    os.environ["HF_TOKEN"] = MADE_UP
    write({"lib/new.json": MADE_UP})
    with pytest.raises(EzpzError, match=r"lib/new\.json:1 holds a secret"):
        choose_files_to_freeze(project, [])


def as_the_reader(*flags):
    """Export and import. Return what the README says that it lacks, and what a rerun misses."""
    ezpz(*EXPORT, *flags)
    ezpz("image", "import", "paper.tar", cwd="..")
    readme = Path("../paper/README.txt").read_text()
    again = RecordedRun.open(Path("../paper"))
    missed = [line for line in again.input_differences() if "missing" in line or "more" in line]
    return re.findall("^- (.*)", readme, re.MULTILINE), missed


def test_weights_that_only_their_owner_can_read_are_packed_if_the_command_names_them():
    commit({"train.sh": "true"})
    write({"tuned/config.json": "{}", "tuned/.metadata": "1"})
    closed = ["model.safetensors", "tuned/model.safetensors", "other.safetensors", "tuned/notes"]
    write(dict.fromkeys([*closed, "rows.csv", "keys.csv", "sealed/rows.csv"], "1\n2\n"), mode=0o600)
    write({"word.txt": "hunter2\n"}, mode=0o600)
    Path("sealed").chmod(0o700)
    named = ["--init=model.safetensors", "tuned", "rows.csv", "keys.csv", "word.txt", "sealed"]
    record_in_image("sh", "train.sh", *named)
    lacks, missed = as_the_reader("--with-inputs")
    packed = [str(f.relative_to("../paper/code")) for f in Path("../paper/code").rglob("*.*")]
    assert sorted(packed) == [
        *("model.safetensors", "rows.csv", "sealed/rows.csv", "train.sh"),
        *("tuned/.metadata", "tuned/config.json", "tuned/model.safetensors"),
    ]
    private = ["keys.csv", "tuned/notes", "word.txt", "other.safetensors"]
    assert missed == [f"{name} is missing (kept private by the author)" for name in private]
    assert "other.safetensors: kept private by the author" in lacks and len(lacks) == 4


def test_the_reader_is_told_of_all_that_is_left_out(project):
    commit({"train.sh": "date +%N >last.pt", "draft.tex": ""})
    Path("scratch").symlink_to("/no/such/scratch")
    run("git", "add", "scratch")
    commit({".gitignore": ""})
    write({f"data/{n}": "" for n in (*range(20), "logs/a", ".netrc")} | {"last.pt": "", "pw": "a"})
    write({f"crowd/{n}": "" for n in range(1001)})
    line = ["-x", "DB_PW=hunter2", "sh", "train.sh", "data", "crowd", "last.pt"]
    record_in_image(*line, "--password-file", "pw", "--pwd", MADE_UP)
    lacks, missed = as_the_reader("--leave-out", "draft.tex")
    assert {
        *(f"data/{n}, which the command names: exported without --with-inputs" for n in range(20)),
        "crowd, which the command names: too many files to list",
        "data/.netrc, which the command names: kept private by the author",
        "data/logs, which the command names: a log, an environment or a hidden folder",
        "draft.tex: left out by the author",
        "last.pt, which the command names: changed by the run itself",
        "pw, which the command names: kept private by the author",
        "scratch: a link to something outside the archive",
        "the value of DB_PW: a secret",
        "a secret in the command, where it says (hidden): give the command after --",
    } == {*lacks}
    assert missed[0] == "crowd is missing (too many files to list)"
    assert missed[-1] == f"14 more files, which {project.parent}/paper/README.txt lists"
    shutil.copytree("data", "../paper/code/data")
    missed = RecordedRun.open(Path("../paper")).input_differences()
    assert [line.split()[0] for line in missed] == ["crowd", "draft.tex", "pw", "scratch"]


def test_the_runs_secrets_are_found_from_a_shell_that_lacks_them():
    commit({"train.sh": f"true\n# {MADE_UP}\n"})
    write({"rows.txt": f"1\n2\n{MADE_UP}x\n"})
    record_in_image("-x", f"SLURM_JWT={MADE_UP}", "sh", "train.sh", "rows.txt")
    error = refusal(*EXPORT, "--with-inputs")
    assert "train.sh:2 (" in error and "rows.txt:3 (" in error
    record = json.loads(export("--leave-out", "train.sh")[1]["record.json"])
    assert record["inputs"]["files"] == {}  # A short secret could be guessed from its hash.


def test_a_key_that_is_added_far_below_its_name_stays_out_of_the_record(project):
    listed = "api_keys:\n" + "  - none\n" * 9
    commit({"added.yaml": listed, "removed.yaml": f"{listed}  - {MADE_UP}\n", "plain.yaml": listed})
    write({"added.yaml": f"{listed}  - {MADE_UP}\n", "removed.yaml": listed, "plain.yaml": "a: 1"})
    code = capture_git_state(project, [], os.environ)
    assert [*code["left_out"]] == ["added.yaml", "removed.yaml"] and MADE_UP not in str(code)
    assert "+a: 1" in code["changes"]["patch"]


def test_a_secret_in_utf_16_or_with_no_name_stays_out_of_the_record(project):
    commit({"edited.yaml": ""})
    for name in ("edited.yaml", "new.yaml"):
        Path(name).write_text(f"api_key: {MADE_UP}\n", encoding="utf-16")
    write({"login.py": f"login('hf_{'aB' * 17}')"})
    assert [*capture_git_state(project, [], os.environ)["left_out"]] == [
        "edited.yaml",
        "login.py",
        "new.yaml",
    ]


def test_a_projects_own_secrets_reach_the_ranks_the_record_and_the_export(project):
    commit({"ezpz.toml": 'vendor = "cpu"\nsecrets = ["--pin"]\nnot_secrets = ["MY_TOKEN"]'})
    show = "import os, ezpz; os.chdir('/'); ezpz.get_logger().info(os.sys.argv[1:])"
    line = [
        "-x",
        "MY_TOKEN=a",
        sys.executable,
        "-c",
        show,
        "--pin",
        "opensesame",
        "--door",
        "hello",
    ]
    result = record_in_image(*line)
    record = Path("../run.json").read_text()
    assert "opensesame" not in result.stdout + result.stderr + record and "hello" in result.stdout
    assert json.loads(record)["exports"] == {"MY_TOKEN": "a"}
    write({"ezpz.toml": 'secrets = ["--door"]'})
    ezpz("image", "export", "--record", "run.json", "-o", "paper.tar", cwd="..")
    with tarfile.open("../paper.tar") as archive:
        public = json.load(archive.extractfile("record.json"))
    assert (public["command"][-1], public["exports"]) == ("(hidden)", {"MY_TOKEN": "a"})


def test_submodules_are_packed_as_they_ran(project, monkeypatch):
    Path("../library").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("../library")
        commit({"model.py": "first", "layers.py": "first"})
    commit({"train.sh": "true"})
    run("git", "-c", "protocol.file.allow=always", "submodule", "add", "../library", "third/lib")
    commit({"train.sh": "true"})
    write({"third/lib/model.py": "committed there"})
    run(*GIT, "-C", "third/lib", "commit", "-am", "next")
    write({"third/lib/layers.py": "edited", "third/lib/new.py": "new", "third/lib/rows.csv": "1"})
    record_in_image("sh", "train.sh")
    run(*GIT, "-C", "third/lib", "commit", "-am", "later", "--allow-empty")
    write({"third/lib/model.py": "later"})
    files = export()[1]
    assert {name: text for name, text in files.items() if "third" in name} == {
        "code/third/lib/layers.py": b"edited",
        "code/third/lib/model.py": b"committed there",
        "code/third/lib/new.py": b"new",
    }
    assert b"- third/lib/rows.csv: " in files["README.txt"]
    code = edit_record("../run.json")["code"] | {"changes": {"patch": "", "files": {}}}
    del code["submodules"]
    edit_record("../run.json", code=code)
    assert b"- third/lib: a git submodule" in export()[1]["README.txt"]


def test_lost_metrics_stop_the_export():
    commit({"train.sh": "true"})
    record_in_image("true")
    edit_record("../run.json", metrics_marks={"/gone/metrics.jsonl": "9-" + "a" * 32})
    assert "add --leave-out metrics" in refusal(*EXPORT)
    assert b"- metrics/: left out" in export("--leave-out", "metrics")[1]["README.txt"]
