"""Submitted runs from start to end, on the stand-in for PBS, with this machine as its node."""

import errno
import json
import os
import secrets
import sys
import time
from pathlib import Path

import pytest
from forked import ezpz, refusal, run_after
from records import stand_in_sif
from support import EZPZ, configure_pbs, pbs_on_this_machine, run, wait_for, write_program

from ezpz.runs.submitted import SubmittedRun
from ezpz.store import RUN_FOLDER_VARIABLE, Store

# Each job does one line of `plan.txt`, and logs a step.
TRAIN = """
import json, os, signal, sys, time
from pathlib import Path
import part

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
state = Path("checkpoints/state.yaml")
step = int(state.read_text())
config = json.load(open("config.json"))
print("result", step, config, part.word, os.environ.get("COLOUR"), Path(sys.prefix).name)
state.write_text(str(step + 1))
Path(f"at-{step}").touch()
exec(Path("plan.txt").read_text().splitlines()[step])
"""
WAIT = "time.sleep(100)"
PREEMPTED = "os.kill(int(os.environ['JOB_SCRIPT']), signal.SIGTERM); time.sleep(100)"
SUBMITTED = "result {} [1] submitted red"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    pbs_on_this_machine(tmp_path / "pbs")
    (tmp_path / "project/checkpoints").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    files = {"train.py": TRAIN, "part.py": "word = 'submitted'", "config.json": "[1]"}
    for name, text in (files | {"checkpoints/state.yaml": "0"}).items():
        Path(name).write_text(text)
    os.environ["COLOUR"] = "red"
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        os.environ.pop(name, None)
    yield
    if jobs := run("qselect").stdout.split():
        run("qdel", "-W", "force", *reversed(jobs), status=None)


def submit(plan, *options, command=("--", "python3", "train.py"), **more):
    """Return the id of its first job."""
    Path("plan.txt").write_text("\n".join(plan))
    return ezpz("submit", "--scheduler", "pbs", *options, *command, **more).stdout.split()[-1]


def edit_everything():
    for name in ("train.py", "part.py", "config.json", "plan.txt", "run.sh", "set_up.sh"):
        Path(name).write_text("edited")


def results(facts):
    return [line for line in facts["log"].splitlines() if line.startswith("result")]


def test_every_job_of_a_chain_has_the_submitted_files_set_up_and_python():
    run(sys.executable, "-m", "venv", "--without-pip", "mine")
    Path("set_up.sh").write_text('export JOB_SCRIPT=$$; cd "$(dirname "${BASH_SOURCE[0]}")"')
    active = {"VIRTUAL_ENV": Path("mine").absolute()}
    plan = [f"time.sleep(1); {PREEMPTED}", PREEMPTED, "pass"]
    job = submit(plan, "--max-jobs", 3, "--env", "set_up.sh", env=active)
    wait_for(Path("at-0").exists)
    edit_everything()
    facts = run_after(job)
    assert results(facts) == [f"{SUBMITTED.format(step)} mine" for step in range(3)]
    assert (facts["state"], len(facts["jobs"])) == ("finished", 3)
    assert Path("checkpoints/state.yaml").read_text() == "3"
    code = json.loads(Path(facts["records"][-1]).read_text())["code"]
    assert code["changes"]["files"]["train.py"]["text"] == TRAIN
    assert not [*(Store().home / "submitted").glob("*/snapshot/*")]


@pytest.mark.parametrize(
    ("options", "command"),
    [
        ([], ["--", "bash", "run.sh"]),
        pytest.param([], ["--", "./run.sh", "a"], marks=pytest.mark.heavy),
        (["--no-launch"], ["--", "python3", "train.py"]),
        ([], ["job.sh"]),
    ],
)
def test_a_lone_job_is_frozen_too(options, command):
    run(sys.executable, "-m", "venv", "--without-pip", "without-ezpz")
    lines = (
        'cd "$(dirname "$0")" && echo "as ${0##*/}"\nPYTHONPATH=. without-ezpz/bin/python train.py'
    )
    write_program(Path("run.sh"), lines)
    settings = f"COLOUR=red EZPZ_HOME={Store().home}"
    Path("job.sh").write_text(f"cd $PBS_O_WORKDIR; {settings} {EZPZ} launch python3 train.py")
    job = submit(["pass"], "--directive=-h", *options, command=command)
    edit_everything()
    run("qrls", job)
    facts = run_after(job)
    assert results(facts)[0].startswith(SUBMITTED.format(0))
    assert ("as run.sh" in facts["log"]) == ("run.sh" in str(command))
    assert Path("checkpoints/state.yaml").read_text() == "1" and not [*Path().glob(".ezpz-*run.sh")]


@pytest.mark.parametrize("first", ["true", '[ "${BASH_SOURCE[0]}" = "$0" ]'])
def test_a_script_that_is_edited_while_it_runs_goes_on_as_it_was(first):
    Path("run.sh").write_text(f"{first} && python3 train.py\necho result as submitted\n")
    plan = ["[time.sleep(0.1) for _ in iter(Path('go').exists, True)]"]
    job = submit(plan, command=["--", "bash", "run.sh"])
    wait_for(Path("at-0").exists)
    Path("run.sh").write_text(f"{first} && python3 train.py\necho result as edited\n")
    Path("go").touch()
    assert results(run_after(job))[1] == "result as submitted"


@pytest.mark.parametrize(
    "flag", ["--live", pytest.param("--live-path=*.json", marks=pytest.mark.heavy)]
)
def test_live_files_are_read_when_the_job_starts(flag):
    job = submit(["pass"], "--directive=-h", flag)
    Path("config.json").write_text("[2]")
    run("qrls", job)
    assert results(run_after(job))[0].startswith("result 0 [2]")


@pytest.mark.parametrize("history", [True, pytest.param(False, marks=pytest.mark.heavy)])
def test_qdel_ends_a_run_and_resume_goes_on_as_it_was_submitted(history, tmp_path):
    configure_pbs(tmp_path / "pbs", server={"job_history_enable": history})
    token = secrets.token_hex(16)
    plan = [WAIT, "print('token', len(os.environ['MY_TOKEN']))"]
    job = submit(plan, "--max-jobs", 2, "-x", f"MY_TOKEN={token}", env={"HF_TOKEN": token})
    wait_for(Path("at-0").exists)
    assert "nothing to resume" in refusal("runs", "resume", job)
    run("qdel", job)
    facts = run_after(job)
    assert (facts["state"], facts["jobs"], len(results(facts))) == ("cancelled", [job], 1)
    assert f"`ezpz runs resume {facts['id']}` continues it" in facts["log"]
    assert not run("grep", "-r", token, Store().home, status=None).stdout

    edit_everything()
    os.chdir("/")
    assert "MY_TOKEN with -x" in refusal("runs", "resume", job)
    said = ezpz("runs", "resume", job, env={"MY_TOKEN": token, "COLOUR": "blue"}).stderr
    facts = run_after(job)
    assert "secret HF_TOKEN" in said and "token 32" in facts["log"]
    assert facts["state"] == "finished" and results(facts)[1].startswith(SUBMITTED.format(1))
    assert "has finished" in refusal("runs", "resume", job)


def test_a_job_that_is_killed_at_once_leaves_its_successor_to_see_why():
    job = submit([WAIT, "pass"], "--max-jobs", 2)
    wait_for(Path("at-0").exists)
    run("qdel", "-W", "force", job)
    facts = run_after(job)
    assert facts["state"] == "cancelled" and not Path("at-1").exists()
    assert "ezpz runs resume" in facts["log"]


def test_a_run_with_progress_survives_a_failure_and_stops_at_two_alike():
    plan = [PREEMPTED, "raise OSError(116, 'Stale file handle')", "[][step]", "[][step]", "pass"]
    facts = run_after(submit(plan, "--max-jobs", 9, "--env", "export JOB_SCRIPT=$$"))
    assert (facts["state"], len(results(facts))) == ("failed", 4) and not run("qselect").stdout
    assert "two jobs in a row failed alike" in facts["why"] and "IndexError" in facts["why"]


@pytest.mark.heavy
def test_a_chain_whose_program_hangs_at_its_start_stops_after_two_jobs():
    plan = ["signal.signal(signal.SIGTERM, signal.SIG_DFL); time.sleep(600)"] * 5
    facts = run_after(submit(plan, "--max-jobs", 5, "--time", "0:00:15", "--warn-before", 2))
    assert (facts["state"], len(results(facts))) == ("failed", 2)
    assert "made no progress" in facts["why"]


TIMED = """
import os, time, torch
weight = torch.ones(1, requires_grad=True)
weight.grad, optimizer = torch.ones(1), torch.optim.Adam([weight])
if os.path.exists("state.pt"):
    optimizer.load_state_dict(torch.load("state.pt"))
for step in range(int(optimizer.state[weight].get("step", 0)) + 1, 61):
    time.sleep(0.1)
    optimizer.step()
    if step % 20 == 0:
        torch.save(optimizer.state_dict(), "state.pt")
    if step == 30 and not os.path.exists("crashed"):
        open("crashed", "w").close()
        os.abort()
    if step == 40:
        os.kill(int(os.environ["JOB_SCRIPT"]), 15)
        time.sleep(100)
"""


@pytest.mark.heavy
def test_the_time_of_a_chain_with_a_restart_adds_up_to_its_wall_time():
    Path("train.py").write_text(TIMED)
    flags = ["--max-jobs", 3, "--retries", 1, "--env", "export JOB_SCRIPT=$$"]
    job = submit([], *flags, command=("--", sys.executable, "train.py"))
    submitted, facts = time.time(), run_after(job)
    ended, spent = Path(facts["records"][-1]).stat().st_mtime, facts["time_spent"]
    print(spent, ended - submitted)
    assert (facts["state"], len(facts["jobs"])) == ("finished", 2)
    assert sum(spent.values()) == pytest.approx(ended - submitted, rel=0.02)
    assert spent["redone_steps"] / spent["training"] == pytest.approx(10 / 60, rel=0.3)
    assert spent["restarts"] > 5 and spent["queue"] > 0 and spent["stalls"] == 0


def test_a_set_up_that_fails_once_costs_one_job():
    set_up = "export JOB_SCRIPT=$$; [ ! -e at-0 ] || ! mkdir stale"
    facts = run_after(submit([PREEMPTED, "pass"], "--max-jobs", 3, "--env", set_up))
    assert (facts["state"], len(facts["jobs"]), len(results(facts))) == ("finished", 3, 2)


def test_a_successor_that_is_cancelled_ends_the_run_with_that_reason():
    plan = [f"[time.sleep(0.1) for _ in iter(Path('go').exists, True)]; {PREEMPTED}"]
    job = submit(plan, "--max-jobs", 2, "--env", "export JOB_SCRIPT=$$")
    successor = run_after(job, lambda facts: len(facts["jobs"]) == 2)["jobs"][1]
    run("qdel", successor)
    Path("go").touch()
    facts = run_after(job)
    assert facts["state"] == "cancelled" and f"{successor}, was cancelled" in facts["why"]


def test_a_folder_that_has_moved_is_named():
    job = submit(["pass"], "--max-jobs", 2, "--directive=-h", "-o", Path("../log").resolve())
    Path.cwd().rename(Path("../elsewhere").resolve())
    run("qrls", job)
    assert "project, is gone" in run_after(job)["why"]
    assert "is gone; put it back" in refusal("runs", "resume", job)


def test_a_full_store_is_named_until_the_run_is_resumed(monkeypatch):
    def fail(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    job = submit([WAIT], "--directive=-h")
    (folder,) = (Store().home / "submitted").glob("[!.]*")
    with monkeypatch.context() as full:
        full.setattr(SubmittedRun, "_append", fail)
        with pytest.raises(OSError, match="quota"):
            SubmittedRun(folder).add_event(started=job)
        ezpz("runs", "cancel", job)
    assert not run("qselect").stdout and "was full" in run_after(job)["why"]

    second = ezpz("runs", "resume", job).stdout.split()[2].rstrip(",")
    wait_for(Path("at-0").exists)
    run("qdel", "-W", "force", second)
    facts = run_after(job)
    assert (facts["state"], facts["why"]) == ("killed", None)
    assert (folder / "reserve").stat().st_size


@pytest.mark.parametrize("how", ["frozen", "live", "rewritten"])
def test_a_users_own_job_script_is_resumed(how):
    rewrite = "open('job.sh', 'w').write('echo result of the new script')" * (how == "rewritten")
    Path("rewrite.py").write_text(rewrite)
    launch = f"EZPZ_HOME={Store().home} {EZPZ} launch python3 rewrite.py" if rewrite else "true"
    Path("job.sh").write_text(f"cd $PBS_O_WORKDIR; {launch}; echo result as submitted")
    job = submit([], *(["--live-path", "job.sh"] if how == "live" else []), command=["job.sh"])
    run_after(job)
    if not rewrite:
        Path("job.sh").write_text("echo result of the new script")
    ezpz("runs", "resume", job)
    assert len(run_after(job)["jobs"]) == 2
    second_log = Path("job.sh.o1").read_text()
    assert second_log == f"result {'as submitted' if how == 'frozen' else 'of the new script'}\n"
    if how == "live":
        Path("job.sh").unlink()
        assert f"{Path.cwd()}/job.sh, is gone" in refusal("runs", "resume", job)


def test_an_image_is_pinned_and_kept_for_a_queued_job(tmp_path):
    old = Store().add(stand_in_sif(tmp_path / "a.sif", vendor="cpu", build=1), "ezpz:cpu")
    job = submit([], "--directive=-h", "--image", "ezpz")
    new = Store().add(stand_in_sif(tmp_path / "a.sif", vendor="cpu", build=2), "ezpz:cpu")
    (folder,) = (Store().home / "submitted").glob("[!.]*")
    inside = ezpz("image", "inspect", "ezpz:cpu", env={RUN_FOLDER_VARIABLE: folder}).stdout
    assert old.sha256 in inside and new.sha256 not in inside
    assert "is queued, needs that image" in refusal("image", "rm", "--force", old.sha256)
    ezpz("image", "rm", "ezpz:cpu")
    ezpz("runs", "cancel", job)
    ezpz("image", "rm", old.sha256)
    assert "is not in the store" in refusal("runs", "resume", job)
