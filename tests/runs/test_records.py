"""Records and reruns on this machine, with no image."""

import json
import os
from pathlib import Path

import pytest
from forked import ezpz, refusal
from records import GIT
from support import EZPZ, run, started, wait_for, written

from ezpz.common.errors import EzpzError
from ezpz.runs.export import restore_recorded_code
from ezpz.runs.inputs import capture_git_state
from ezpz.runs.record import read_record

FORMAT_1 = Path(__file__).with_name("record-format-1.json")


@pytest.fixture
def checkout(monkeypatch):
    Path("project/src").mkdir(parents=True)
    monkeypatch.chdir("project")
    Path("src/run.sh").write_text('echo "committed $MODE $TORCH_LOGS"\n')
    Path("gone.py").touch()
    Path("table.bin").write_bytes(b"\0\1")
    Path(".gitattributes").write_text("table.bin export-ignore\n")
    for command in ("init", "add .", "commit -m first", "config diff.noprefix true"):
        run(*GIT, *command.split())
    return Path.cwd()


def tree(folder):
    files = (
        file for file in Path(folder).rglob("*") if file.is_file() and ".git" not in file.parts
    )
    return {str(f.relative_to(folder)): (f.read_bytes(), os.access(f, os.X_OK)) for f in files}


def test_the_code_comes_back_byte_for_byte_without_results_or_secrets(checkout, tmp_path):
    Path("src/run.sh").write_bytes(b"echo caf\xe9 \r\n")
    Path("table.bin").write_bytes(bytes(range(256)))
    Path("gone.py").unlink()
    Path("src/it's new.py").write_text("print('ü')")
    Path("src/it's new.py").chmod(0o755)
    Path("settings.json").write_text("{}")
    expected = tree(checkout)
    Path("outputs").mkdir()
    for name in (".env", "outputs/config.yaml", "weights.pt"):
        Path(name).write_text("left out")
    code = json.loads(
        json.dumps(capture_git_state(checkout / "src", ["--config=../settings.json"], os.environ))
    )

    run(*GIT, "stash", "--include-untracked")
    run("git", "init", tmp_path)  # The copy may lie inside some other repository.
    restore_recorded_code(code, tmp_path / "copy", os.environ)
    assert tree(tmp_path / "copy") == expected


def test_secrets_in_a_committed_template_are_not_kept(checkout):
    files = [Path(name) for name in (".env", "src/.env", ".env.local")]
    for file in files:
        file.write_text("KEY=\n")
    for command in ("add -f .", "commit -m templates"):
        run(*GIT, *command.split())
    for file in files:
        file.write_text("KEY=hush\n")
    Path("gone.py").write_text("edited")
    patch = capture_git_state(checkout, [], os.environ)["changes"]["patch"]
    assert "edited" in patch and "hush" not in patch


def test_changes_over_the_limit_are_not_kept(checkout, tmp_path):
    Path("gone.py").write_text("# long\n" * 200_000)
    code = capture_git_state(checkout, [], os.environ)
    assert code["changes"] is None and len(code["commit"]) == 40
    with pytest.raises(EzpzError, match="over 1 MiB"):
        restore_recorded_code(code, tmp_path / "copy", os.environ)


def test_changes_that_git_cannot_list_are_not_taken_for_none(checkout):
    Path("gone.py").write_text("edited")
    Path(".git/index").write_text("damaged")
    assert capture_git_state(checkout, [], os.environ)["changes"] is None


def test_ordinary_arguments_are_run_again_and_a_hidden_setting_is_asked_for():
    line = ["-x", "TRAIN_TOKENS=10B", "-x", f"RUN_KEY={'3f9a' * 8}", "--record", "run.json"]
    words = ["--model_key", "gpt2", "--obsm_key", "X_pca", "--think_token", "<think>"]
    ezpz("launch", *line, "sh", "-c", 'echo $TRAIN_TOKENS $RUN_KEY "$@"', "sh", *words)
    assert "give it with -x RUN_KEY=VALUE" in refusal("rerun", "run.json")
    assert ezpz("rerun", "run.json", "-x", "RUN_KEY=a").stdout.split() == ["10B", "a", *words]


def test_outside_git_the_script_and_its_neighbours_are_kept(tmp_path):
    for name in ("train.py", "model.py", "notes.txt"):
        Path(name).write_text(name)
    code = capture_git_state(tmp_path, ["python3", "train.py"], os.environ)
    assert code["commit"] is None and list(code["changes"]["files"]) == ["model.py", "train.py"]


@pytest.mark.slow
def test_a_project_with_no_commit_keeps_its_code_and_its_lock(tmp_path):
    kept = ["ezpz.lock", "ezpz.toml", "jobs/train.py", "src/mine/__init__.py"]
    for name in (*kept, "data/table.csv", "src/mine/weights.bin"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    run(*GIT, "init")
    code = capture_git_state(tmp_path / "jobs", ["python3", "train.py"], os.environ)
    assert (code["root"], [*code["changes"]["files"]]) == (str(tmp_path), kept)


def test_a_rerun_repeats_the_launch_and_lists_what_differs(checkout, tmp_path):
    env = {"TORCH_LOGS": "all", "NCCL_DEBUG": "INFO", "NCCL_TOKEN": "hush-hush"}
    line = ["-np", 2, "-x", "MODE=a", "-x", "HF_TOKEN=hush", "--record", "../run.json"]
    ezpz("launch", *line, "sh", checkout / "src/run.sh", env=env)
    (kept,) = Path(os.environ["EZPZ_HOME"], "runs").iterdir()
    assert (
        kept.read_text() == (tmp_path / "run.json").read_text() and "hush" not in kept.read_text()
    )
    record = read_record(kept)
    assert record["outcome"]["status"] == 0 and record["layout"]["ranks_per_node"] == 2

    same = ezpz("rerun", "run.json", cwd=tmp_path, env={"NCCL_DEBUG": "INFO", "HF_TOKEN": "new"})
    assert same.stdout == "committed a all\n" * 2 and same.stderr.count("Differs") == 1
    assert "in no pinned image" in same.stderr

    Path("src/run.sh").write_text("echo edited")
    other = ezpz("rerun", kept, "-np", 1)
    differences = [
        line.partition("record: ")[2] for line in other.stderr.splitlines() if "Differs" in line
    ]
    assert other.stdout == "edited\n" and differences[0].startswith("uncommitted changes: was none")
    assert differences[0].endswith(", in src/run.sh")
    assert {"NCCL_DEBUG: was INFO, is (none)", "ranks_per_node: was 2, is 1"} <= {*differences}


@pytest.mark.slow
def test_failed_and_killed_launches_have_records():
    ezpz("launch", "--record", "failed.json", "sh", "-c", "exit 3", "--api-key", "hush", status=3)
    assert read_record(Path("failed.json"))["outcome"]["status"] == 3
    assert "give it again after --" in refusal("rerun", "failed.json")
    with started(EZPZ, "launch", "--record", "killed.json", "sh", "-c", "echo 1 >up; sleep 60"):
        written("up")
        wait_for(lambda: json.loads(Path("killed.json").read_text())["code"])
    assert read_record(Path("killed.json"))["outcome"] is None


def test_a_store_that_cannot_take_the_record_does_not_stop_the_job():
    result = ezpz("launch", "echo", "ran", env={"EZPZ_HOME": "/proc/none"})
    assert result.stdout == "ran\n" and result.stderr.count("cannot be written") == 1
    (instead,) = Path().glob("ezpz-run-*.json")
    assert read_record(instead)["outcome"]["status"] == 0 and instead.name in result.stderr
    assert "cannot write --record" in refusal("launch", "--record", "/proc/none/x", "true")


def test_a_record_of_format_1_runs():
    result = ezpz("rerun", FORMAT_1, "--trust")
    assert result.stdout == "hello from format 1\n" * 2 and "hosts: was n[1-2]" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no run record"), ("[1]", "no run record"), ('{"format": 2}', "newer ezpz")],
)
def test_files_that_are_no_records(text, message):
    Path("run.json").write_text(text)
    assert message in refusal("rerun", "run.json")


def test_a_count_that_a_json_tool_wrote_as_a_float():
    ezpz("launch", "--record", "run.json", "true")
    record = json.loads(Path("run.json").read_text())
    record["layout"]["nodes"] = 1.0
    Path("run.json").write_text(json.dumps(record))
    assert "1 rank, 1 per node" in ezpz("rerun", "run.json").stderr
