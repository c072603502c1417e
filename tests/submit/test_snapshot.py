"""What a program reads of a snapshot, and what counts as the run's own writing."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
from support import run

from ezpz.node import hook
from ezpz.node.hook import snapshot as rule
from ezpz.project import code
from ezpz.project.code import find_root_and_commit
from ezpz.submit import snapshot
from ezpz.submit.job_setup import find_import_folders
from ezpz.submit.snapshot import files_written_by_shell


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def chosen(*command, live=(), with_inputs=True):
    choice = snapshot.choose_snapshot_files(
        find_root_and_commit(Path.cwd()),
        snapshot.JobCommands(command, has_dependency=not with_inputs),
        live,
        os.environ,
    )
    return [sorted(os.path.relpath(path) for path in paths) for paths in choice]


def commit():
    run("git", "init", "-q")
    run("git", "add", ".")
    run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-qm", "a")


class Frozen:
    """A snapshot of the working directory, and a job of it."""

    def __init__(self, tmp_path, name, script):
        self.folder = tmp_path / "runs" / name / "snapshot"
        snapshot.take_snapshot(
            self.folder,
            Path.cwd(),
            snapshot.choose_snapshot_files(
                find_root_and_commit(Path.cwd()),
                snapshot.JobCommands(["sh", "-c", script]),
                (),
                os.environ,
            ).kinds,
        )
        self.timeline = rule.Snapshot(str(self.folder)).new_job_activity_log(name)
        self.env = {
            rule.FOLDER_VARIABLE: self.folder,
            "PYTHONPATH": hook.install_sitecustomize_hook(self.folder.parent, False),
        }

    def python(self, *words):
        rule.log_what_job_runs(self.timeline, rule.PROGRAM)
        words = words if words[0].startswith("-") or words[0].endswith(".py") else ("-c", *words)
        return self._job(sys.executable, *words)

    def shell(self, script):
        rule.log_what_job_runs(self.timeline, rule.SHELL)
        script = script.replace("python3", sys.executable)
        return self._job("sh", "-c", script, **{rule.TIMELINE_VARIABLE: self.timeline})

    def _job(self, *words, **env):
        self.result = run(*words, env=self.env | env)
        rule.log_what_job_runs(self.timeline, rule.OVER)
        time.sleep(0.03)  # A file's time is a few milliseconds coarse.
        return self.result.stdout


@pytest.fixture
def freeze(tmp_path, monkeypatch):
    (project := tmp_path / "it's a project").mkdir()
    monkeypatch.chdir(project)

    def freeze(files, name="one", script=""):
        write(files)
        return Frozen(tmp_path, name, script)

    return freeze


def edit(files):
    write(files)
    time.sleep(0.03)


@pytest.mark.parametrize("has_git", [False, True])
def test_which_files_are_frozen(freeze, has_git, monkeypatch):
    monkeypatch.setattr(code, "LARGEST_INPUT", 100)
    frozen = ["train.py", "logs/__init__.py", "lib/deep/part.py", "config.json", "small/rows.csv"]
    write(dict.fromkeys(frozen, "a"))
    if has_git:
        commit()
    write(dict.fromkeys(["new.py", "data/prepare.py", "data/meta.json", "steer.yaml", ".env"], "a"))
    write(
        dict.fromkeys(["outputs/a/config.yaml", "env/pyvenv.cfg", "env/x.py", "slurm-1.out"], "a")
    )
    write({"data/train.bin": "a" * 101, "model.pt": "a" * 101, "../shared.yaml": "a"})
    write(dict.fromkeys(["saved/latest", "saved/step-2/.metadata", "saved/step-2/a.yaml"], "a"))
    names, too_large = chosen("python3", "train.py", "--base=../shared.yaml", live=["steer.*"])
    assert names == sorted([*frozen, "new.py", "data/prepare.py", "../shared.yaml"])
    assert too_large == ["data", "model.pt"]
    assert ("config.json" in chosen(with_inputs=False)[0]) == has_git


def test_a_home_gives_only_its_code(freeze):
    os.environ["HOME"] = str(Path.cwd())
    write(
        dict.fromkeys(
            ["train.py", "lib/part.py", "taxes.txt", "mail/old/x.py", "rows.csv", "a.json"], "a"
        )
    )
    assert chosen("python3", "train.py", "rows.csv")[0] == [
        "a.json",
        "lib/part.py",
        "rows.csv",
        "train.py",
    ]


READS = """
import glob, inspect, json, os, pathlib, pickle, sys
import part, logs.writer, plain.inner
here = pathlib.Path(__file__).parent
print(part.word, logs.writer.word, plain.inner.word, inspect.getsource(part).strip())
print(json.load(open("config.json")), (here / "rows/a.txt").read_text(), glob.glob("rows/*"))
print(os.path.getsize("config.json"), os.listdir("rows"), here == pathlib.Path.cwd(), sys.argv[1:])
print(os.read(os.open("rows/../rows/a.txt", os.O_RDONLY), 9))
assert pickle.loads(pickle.dumps(open)) is open
"""


@pytest.mark.parametrize("how", ["edited", "removed"])
@pytest.mark.parametrize("words", [["train.py"], ["-u", "train.py"], ["-m", "train"]])
def test_a_program_reads_what_was_submitted(freeze, how, words):
    modules = dict.fromkeys(["part.py", "logs/writer.py", "plain/inner.py"], "word = 'old'\n")
    files = {"train.py": READS, "logs/__init__.py": "", "config.json": "[1]", "rows/a.txt": "old"}
    frozen = freeze(files | modules)
    before = frozen.python(*words, "x")
    edit(dict.fromkeys(files | modules, "word = 'edited'"))
    for path in Path().iterdir() if how == "removed" else ():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert frozen.python(*words, "x") == before and before.startswith("old old old")
    assert "config.json has changed, and the run reads it as it was" in frozen.result.stderr
    if how == "edited":  # The run has left no bytecode of its own for the user's Python.
        assert run(sys.executable, "-c", "import part; print(part.word)").stdout == "edited\n"


def test_a_spawned_worker_runs_the_submitted_script(freeze):
    script = """import multiprocessing as mp
def work(): return "old"
if __name__ == "__main__":
    with mp.get_context("spawn").Pool(1) as pool: print(pool.apply(work))"""
    frozen = freeze({"train.py": script})
    edit({"train.py": script.replace("old", "edited")})
    assert frozen.python("train.py") == "old\n"


SHOW = "print(open('saved/state.yaml').read().strip())"


@pytest.mark.parametrize(
    "statement",
    [
        "open('saved/state.yaml', 'w').write('2')",
        "pathlib.Path('new').write_text('2'); os.replace('new', 'saved/state.yaml')",
        "os.mkdir('new'); open('new/state.yaml', 'w').write('2'); shutil.rmtree('saved'); "
        "os.rename('new', 'saved')",
        "os.symlink('saved/state.yaml', 'last'); open('last', mode='w').write('2')",
        "os.system('echo 2 >saved/state.yaml')",
        "subprocess.check_call(['sed', '-i', 's/.*/2/', 'saved/state.yaml'])",
    ],
)
def test_what_python_writes_is_the_runs(freeze, statement):
    frozen = freeze({"saved/state.yaml": "1"})
    frozen.python(f"import os, pathlib, shutil, subprocess; {statement}")
    assert frozen.python(SHOW) == "2\n" and Path("saved/state.yaml").read_text().strip() == "2"


def test_what_the_run_removes_stays_away(freeze):
    frozen = freeze({"saved/1/state.yaml": "1", "saved/weights.pt": b"\0"})
    frozen.python("import shutil; shutil.rmtree('saved/1')")
    frozen.shell("rm saved/weights.pt")
    assert frozen.python("import os; print(os.listdir('saved'))") == "[]\n"


def test_an_edit_that_the_run_replaces_is_kept(freeze):
    frozen = freeze({"saved/state.yaml": "1"})
    edit({"saved/state.yaml": "by hand"})
    assert frozen.python(f"{SHOW}; open('saved/state.yaml', 'w').write('2')") == "1\n"
    assert Path(frozen.result.stderr.split(" kept in ")[1].strip()).read_text() == "by hand"
    assert frozen.python(SHOW) == "2\n"


def test_what_a_shell_writes_around_its_python_is_the_runs(freeze):
    frozen = freeze(
        {"config.yaml": "0\n", "count.txt": "0\n", "other.yaml": "0\n"},
        script="tee config.yaml count.txt other.yaml",
    )
    commit()
    # From inside the Python, and with no name that it could see, this is as the user's editor.
    Path("../editor").write_text("echo edited >other.yaml")
    show = "import os, time; time.sleep(0.03); os.system('sh ../editor'); time.sleep(0.03); "
    show += "print(*(open(name).read().strip() for name in sorted(os.listdir()) if name[0] != '.'))"
    assert frozen.shell(f'echo 1 >config.yaml; python3 -c "{show}"; echo 1 >count.txt') == "1 0 0\n"
    assert frozen.python(show) == "1 1 0\n"


def test_what_a_shell_removes_stays_away_and_what_the_user_removes_does_not(freeze):
    frozen = freeze({"saved/state.yaml": "1", "rows/a.csv": "1"}, script="rm -r saved rows")
    Path("../editor").write_text("rm -r rows")
    show = "import glob, os, time; os.mkdir('saved'); time.sleep(0.03); os.system('sh ../editor'); "
    assert (
        frozen.shell(f"rm -r saved; python3 -c \"{show} print(*glob.glob('*/*'))\"")
        == "rows/a.csv\n"
    )


def test_an_edit_while_a_script_runs_that_does_not_write_the_file_is_the_users(freeze):
    script = "mkdir -p outputs; python3 -m train config.yaml >train.out"
    frozen = freeze(
        {"config.yaml": "0", "train.py": "print(open('config.yaml').read())"}, script=script
    )
    Path("train.py").unlink()
    frozen.shell(f"echo edited >config.yaml; {script}")
    assert Path("train.out").read_text() == "0\n"


@pytest.mark.parametrize(
    ("script", "written"),
    [
        ("module load conda; python3 train.py --config a.yaml 2>&1 >/dev/null | tee run.log", ""),
        ("sed -i 's/a.yaml/x/' b.yaml  # rm a.yaml", "b.yaml"),
        ('OUT=b.yaml\nenvsubst <a.yaml > "$OUT"', "b.yaml"),
        ("cp a.yaml b.yaml; rm -rf saved/", "b.yaml saved/state.txt"),
        ("if true; then . ./inner.sh; fi", "a.yaml"),
        ("git checkout main", "a.yaml b.yaml inner.sh saved/state.txt train.py"),
    ],
)
def test_which_files_a_script_may_write(freeze, script, written):
    write(dict.fromkeys(["a.yaml", "b.yaml", "saved/state.txt", "train.py"], ""))
    write({"inner.sh": "date >>a.yaml"})
    files = [path.resolve() for path in Path().rglob("*.*")]
    found = files_written_by_shell(files, ["bash", "-c", script], [])
    assert sorted(map(os.path.relpath, found)) == written.split()


def test_a_binary_file_is_the_runs_if_it_changed_during_a_job(freeze):
    frozen = freeze({"weights.pt": b"\0a", "rows.npy": b"\0a"})
    edit({"rows.npy": b"\0b"})
    frozen.python("import io; io.FileIO('weights.pt', 'w').write(b'\\0c')")  # As C would.
    assert (
        frozen.python("print(open('weights.pt').read()[1], open('rows.npy').read()[1])") == "c a\n"
    )


def test_the_runs_of_a_sweep_collect_their_results_in_one_file(freeze):
    runs = [freeze({"results.json": "[]", "rows.csv": ""}, name) for name in "ab"]
    for number, frozen in enumerate(runs):
        frozen.python(
            f"import json; all = [*json.load(open('results.json')), {number}]; "
            f"json.dump(all, open('results.json', 'w')); open('rows.csv', 'a').write('{number}')"
        )
    assert (Path("results.json").read_text(), Path("rows.csv").read_text()) == ("[0, 1]", "01")


def test_the_runs_of_a_sweep_keep_their_own_settings_though_they_save_them(freeze):
    runs = [freeze({"config.json": f"[{number}]"}, str(number)) for number in (1, 22)]
    code = (
        "text = open('config.json').read(); open('config.json', 'w').write(text + ' '); print(text)"
    )
    assert [frozen.python(code) for frozen in runs] == ["[1]\n", "[22]\n"]


def test_a_run_that_is_submitted_during_another_finds_that_ones_latest_checkpoint(freeze):
    save = (
        "import io; open('latest', 'w').write('{0}'); io.FileIO('last.pt', 'w').write(b'\\0-{0}')"
    )
    (first := freeze({"train.py": ""}, "first")).python(save.format(100))
    second = freeze({}, "second")
    first.python(save.format(200))
    assert second.python("print(open('latest').read(), open('last.pt').read()[2:])") == "200 200\n"


def test_an_edited_file_can_be_changed_in_place_and_a_removed_one_copied(freeze):
    frozen = freeze({"state.json": "1", "split.npy": b"\0a"})
    Path("split.npy").unlink()
    edit({"state.json": "edited"})
    code = "import shutil; shutil.copy2('split.npy', 'b'); print(open('state.json', 'r+').read())"
    assert frozen.python(code) == "1\n" and Path("b").read_bytes() == b"\0a"


def test_code_and_settings_outside_the_project_are_frozen(freeze):
    outside = ["../editable/src/lab/a.py", "../lib/part.py", "../shared/model/base.yaml"]
    write(dict.fromkeys([*outside, "conf/wandb/default.yaml"], "a"))
    Path("linked").symlink_to("../shared")
    origin = {"url": Path("../editable").resolve().as_uri(), "dir_info": {"editable": True}}
    write({"../env/lib/python3/site-packages/lab-1.dist-info/direct_url.json": json.dumps(origin)})
    folders = find_import_folders(Path("../env"), ["-x", "PYTHONPATH=../lib"], False, os.environ)
    choice = snapshot.choose_snapshot_files(
        find_root_and_commit(Path.cwd()),
        snapshot.JobCommands(import_folders=folders),
        (),
        os.environ,
    )
    assert sorted(map(os.path.relpath, choice.kinds)) == [*outside, "conf/wandb/default.yaml"]


WRITES_TO_MOUNTS = """
import sys
from pathlib import Path
from ezpz.submit.job_snapshot import JobSnapshot

job = JobSnapshot(Path(sys.argv[1]), "1")
with job.activate(None, is_alone=True):
    for bind in job.launch_overrides(["sh"], in_image=True).binds:
        if bind.inside:
            Path(bind.source).write_text(Path(bind.source).read_text() + "0")
"""


def test_what_a_container_writes_to_a_mounted_copy_reaches_the_folder(freeze):
    frozen = freeze({"step.txt": "1", "rows.csv": "a\n"})
    edit({"step.txt": "1 by hand", "rows.csv": "a\nb\n"})
    run(sys.executable, "-c", WRITES_TO_MOUNTS, frozen.folder)
    assert (Path("step.txt").read_text(), Path("rows.csv").read_text()) == ("10", "a\nb\n0")
    assert [file.read_text() for file in frozen.folder.glob("replaced/**/*.*")] == ["1 by hand"]


def test_a_snapshot_that_cannot_be_read_stops_the_program(freeze):
    (frozen := freeze({"train.py": ""})).folder.joinpath("index").unlink()
    result = run(sys.executable, "-c", "print('ran')", env=frozen.env, status=None)
    assert result.returncode and not result.stdout and "cannot read the run's" in result.stderr
