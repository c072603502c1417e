"""What a rank finds inside the image."""

import json
import os
import shutil
from pathlib import Path

from manual import blocks
from support import AWKWARD_WORDS, ezpz, write_program

PLAIN_TORCH = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(total.item())
dist.destroy_process_group()
"""


def inside(*arguments, **options):
    return ezpz("launch", "--image", "ezpz:cpu", "-np", 2, *arguments, **options)


def test_a_plain_pytorch_script_runs_from_a_sif_named_by_the_variable(image):
    Path("train.py").write_text(PLAIN_TORCH)
    result = ezpz("launch", "-np", 2, "python3", "train.py", env={"EZPZ_IMAGE": image["path"]})
    assert result.stdout == "3\n3\n"
    assert "staged" not in inside("true").stderr
    os.environ["EZPZ_LOG_LEVEL"] = "debug"
    details = inside("true").stderr
    assert "already staged" in details and "[D][ezpz/launch] Container: " in details


def test_words_variables_and_directory_are_as_outside(image, monkeypatch):
    Path(folder := "it's a $dir").mkdir()
    monkeypatch.chdir(folder)
    code = (
        "import json, os, sys; open('made', 'w'); "
        "print(json.dumps([sys.prefix, os.getcwd(), sys.argv[1:], dict(os.environ)]))"
    )
    env = {"AWKWARD": " ".join(AWKWARD_WORDS), "PYTHONPATH": "/host", "APPTAINERENV_EXTRA": "1"}
    result = inside("--", "python3", "-c", code, *AWKWARD_WORDS, env=env)
    ranks = result.stdout.splitlines()
    assert len(ranks) == 2
    for prefix, cwd, words, variables in map(json.loads, ranks):
        assert (prefix, cwd, words) == ("/venv", str(Path.cwd()), AWKWARD_WORDS)
        assert variables["AWKWARD"] == env["AWKWARD"] and variables["EXTRA"] == "1"
        assert variables["PYTHONPATH"] == f"{variables['EZPZ_NOTES']}/hook"  # ezpz's own.
    assert result.stderr.count("-x PYTHONPATH") == 1
    assert Path("made").stat().st_uid == os.getuid()


def test_x_and_bind_reach_inside(image, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/mine.py").write_text("print('found')")
    result = inside("--bind", f"{tmp_path}/lib:/data", "-x", "PYTHONPATH=/data", "-m", "mine")
    assert result.stdout == "found\n" * 2


def test_a_program_that_only_the_host_has(image):
    assert "'git' is not a program in the image" in inside("git", status=127).stderr


def test_ranks_that_cannot_join_get_a_container_each(image, tmp_path):
    # A stand-in for a setuid Apptainer, whose namespaces refuse nsenter.
    write_program(tmp_path / "bin/nsenter", "exit 1")
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHONPATH": "/host"}
    result = inside("sh", "-c", "echo $RANK $(command -v python3) ${PYTHONPATH#*/hook}", env=env)
    assert sorted(result.stdout.splitlines()) == [f"{rank} /venv/bin/python3" for rank in (0, 1)]
    assert "its own container" in result.stderr


def test_an_image_that_does_not_start_is_reported_once(image, tmp_path):
    broken = Path(shutil.copy(image["path"], "broken.sif"))
    with broken.open("r+b") as file:
        file.seek(file.read(1 << 20).index(b"hsqs"))
        file.write(b"junk")
    env = {"EZPZ_STAGE_DIR": tmp_path / "stage", "EZPZ_HOME": tmp_path / "home"}
    result = ezpz("launch", "--image", broken, "-np", 2, "true", env=env, status=1)
    assert result.stderr.count("the container did not start") == 1
    broken.unlink()
    shutil.rmtree(tmp_path / "stage")


def test_the_first_guides_script_runs_and_its_report_can_be_rebuilt_in_the_image(image):
    Path("train.py").write_text(next(block.text for block in blocks("quickstart") if block.file))
    assert "step=19" in inside("--", "python3", "train.py").stdout
    (report := Path("outputs/first/report.md")).rename("first.md")
    ezpz("launch", "--image", "ezpz:cpu", "-np", 1, "--", "ezpz", "report", report.parent)
    assert report.read_text().startswith(Path("first.md").read_text() + "\n## Time Spent\n")


def test_the_images_own_folder_is_not_taken_for_the_working_directory(image):
    assert "add --bind /opt" in inside("true", cwd="/opt", status=1).stderr
    inside("--bind", "/opt", "true", cwd="/opt")


def test_statx_is_answered_in_a_mounted_image(image):
    line = ["launch", "--image", "ezpz:cpu", "stat", "-c", "%F %W", "/venv"]
    assert ezpz(*line, timeout=60).stdout.startswith("directory")
