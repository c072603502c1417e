"""A chain that release 97480c2 submitted to PBS, with a made-up secret that has a quote in it."""

import os
import shutil
import sys
from pathlib import Path

from forked import ezpz, run_after
from support import pbs_on_this_machine, run, write_program

from ezpz.cluster.schedulers import PBS
from ezpz.runs.listing import all_runs
from ezpz.runs.submitted import SubmittedRun
from ezpz.store import Store
from ezpz.submit.chain import ChainedJob

STORED = Path(__file__).with_name("format-1") / "submitted"


def test_it_is_listed_and_its_next_job_gets_the_secret(tmp_path):
    (folder,) = Path(shutil.copytree(STORED, Store().home / "submitted")).iterdir()
    write_program(tmp_path / "bin/qsub", "cat >given; echo 42.head")
    write_program(tmp_path / "bin/qstat", "echo '41.head me workq train -- 1 1 -- 01:00 R 00:01'")
    os.environ.update(PATH=f"{tmp_path}/bin:/bin", PBS_JOBID="41.head", MY_TOKEN="it's made up")
    assert ChainedJob(SubmittedRun(folder), PBS, "41.head", os.environ).begin()
    (listed,) = all_runs(os.environ)
    assert (listed.state, listed.jobs) == ("running", ["41.head", "42.head"])
    assert listed.command == ["python3", "train.py"]

    start = Path("given").read_text().partition("\neval ")[0].replace("/tmp/release/project", ".")
    assert run("env", "-i", "bash", "-c", f'{start}\necho "$MY_TOKEN"').stdout == "it's made up\n"


def test_it_resumes_with_its_own_copy_of_the_code_and_what_it_wrote_there(tmp_path):
    (folder,) = Path(shutil.copytree(STORED, Store().home / "submitted")).iterdir()
    places = {"/tmp/release/project/../venv": sys.prefix, "/tmp/release/store": Store().home}
    for file in (folder / "job.sh", folder / "run.json"):
        for old, new in (places | {"/tmp/release": tmp_path}).items():
            file.write_text(file.read_text().replace(old, str(new)))
    # That release ran its copy, so a path made from __file__ led there.
    (copy := tmp_path / "project/.ezpz-run-aae642ec").mkdir(parents=True)
    (copy / "train.py").write_text(
        "import os; print('step', open(__file__[:-8] + 'step').read(), os.environ['MY_TOKEN'])"
        "; print(open('state.yaml').read())"
    )
    os.utime(copy / "train.py", (0, 0))
    (copy / "step").write_text("7")
    os.utime(copy / "step", (2**32, 2**32))
    (copy / "state.yaml").write_text("as submitted")
    os.utime(copy / "state.yaml", (0, 0))
    Path("project/state.yaml").write_text("by job 1")
    SubmittedRun(folder).add_event(started="41.head")
    Path("project/train.py").write_text("print('edited')")
    pbs_on_this_machine(tmp_path / "pbs")
    ezpz("runs", "resume", "aae642ec", env={"MY_TOKEN": "it's made up"})
    facts = run_after("aae642ec")
    assert facts["state"] == "finished" and "step 7 it's made up\nby job 1" in facts["log"]
