import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import AWKWARD_WORDS, ROOT, STAND_INS, configure_pbs, ezpz, refusal, run, write_program

from ezpz.cluster.schedulers import PBS
from ezpz.common.files import current_umask
from ezpz.submit import script as batch
from ezpz.submit.job_setup import EZPZ_COMMAND, JobSetup


def script(*words, **options):
    text = ezpz("submit", "--dry-run", *words, **options).stdout
    text = re.sub(r"/\S*/submitted/\w+", "RUN", text)
    return text.replace(EZPZ_COMMAND, "ezpz").replace(str(Path.cwd()), "CWD").splitlines()


def test_aurora():
    line = "--site aurora -N4 -t 1-02:00:00 -q capacity --image ezpz -ppn 6 -- python3 src/train.py"
    assert [
        line for line in script(*line.split(), env={"PROJECT": "lab"}) if "EZPZ_HOME" not in line
    ] == [
        "#!/bin/bash -l",
        *("#PBS -l select=4", "#PBS -l walltime=26:00:00", "#PBS -q capacity", "#PBS -A lab"),
        *("#PBS -l filesystems=home:flare", "#PBS -N train", "#PBS -l place=scatter"),
        *(
            "#PBS -o localhost:CWD/",
            "#PBS -j oe",
            "#PBS -k doe",
            f"#PBS -W umask={current_umask():04o}",
        ),
        f"#PBS -S {ROOT}/ezpz/cluster/schedulers/pbs_shell.sh",
        *(f"umask {current_umask():04o}", "export EZPZ_RUN_FOLDER=RUN"),
        "ezpz_report() { ezpz runs in-job --part-of RUN --set-up-failed $?; }",
        *("trap ezpz_report EXIT", "cd CWD || exit"),
        "exec ezpz launch --image ezpz --site aurora -ppn 6 --part-of RUN -- python3 src/train.py",
    ]


def test_sbatchs_options_become_directives_and_the_launchs_own_do_not():
    line = "-o out -e err -J name --exclude n1 -w n2 -n 2 -x A=b --mpi=pmix --gpu-bind=closest"
    lines = script("--scheduler", "slurm", *line.split(), "--", "true")
    assert {
        f"#SBATCH {text}" for text in ("-o out", "-e err", "-J name", "--exclude n1", "-w n2")
    } <= set(lines)
    assert lines[-1].startswith("exec ezpz launch -n 2 -x A=b --mpi=pmix --gpu-bind=closest --part")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--test-only -- true", "how sbatch itself behaves"),
        ("--directive=--quiet -- true", "would not tell the job's id"),
        ("--chdir sub -- true", "cd there"),
        ("./job.sh a", "has a header"),
    ],
)
def test_what_slurm_would_take_otherwise_than_meant_is_refused(words, message):
    Path("job.sh").write_text("#!/bin/sh\n#SBATCH -t 2\n")
    line = ["submit", "--scheduler", "slurm", "--dry-run", *words.split()]
    assert message in refusal(*line, status=None)


def test_frontier_gets_its_directives_and_survives_a_lost_node():
    lines = script("--site", "frontier", "-N3", "-nh", 2, "--auto-retry", "-m", "pkg.train")
    directives = {line.removeprefix("#SBATCH ") for line in lines}
    assert {"-C nvme", "--qos=debug", "--no-kill", "--job-name=pkg.train"} <= directives
    assert lines[-2] == "ezpz_setup_env || exit" and lines[-1].endswith("-- python3 -m pkg.train")


def test_a_stand_in_qsub_gets_the_script_with_the_variables_on_its_input_alone(tmp_path):
    write_program(tmp_path / "bin/qsub", 'echo "$*" >called; cat >given; echo 12.pbs')
    env = {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "HOSTFILE": "this job's",
        "MINE": "a 'b'",
    }
    line = ["--scheduler", "PBS", "--env", "exec env", "-xHF_TOKEN=hush", "--", "true"]
    result = ezpz("submit", *line, env=env)
    (saved,) = Path().glob(".ezpz-submit-*.sh")
    assert result.stdout == saved.read_text() + "Submitted job 12.pbs\n"
    assert "hush" not in result.stdout + Path("called").read_text()
    seen = run("env", "-i", "bash", "given").stdout.splitlines()
    assert {"HF_TOKEN=hush", "MINE=a 'b'"} <= set(seen) and "HOSTFILE=this job's" not in seen


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 1, "no command"),
        (["-t", "90", "true"], 1, "write HH:MM:SS"),
        (["--job-name", "a\n#PBS -V", "true"], 1, "cannot go into a job script"),
        (["--image", "ezpz:xpu", "true"], 1, "unknown image"),
        (["--env", "setup.sh", "true"], 1, "setup.sh does not exist"),
        (["-x", "1=2", "--", "true"], 2, "not a variable's name"),
        (["--retrie", "2", "--", "true"], 2, "did you mean --retries"),
        (["--auto-retry", "--", "true"], 1, "add -nh or -np"),
        (["-N", "2", "-nh", "4", "--", "true"], 1, "needs 4 nodes"),
        (["-N", "2", "--", "torchrun", "--nnodes=1", "x.py"], 1, "trains alone on each node"),
        (["--engine", "dokcer", "--", "true"], 2, "did you mean docker"),
        (["--image", "lost:1", "true"], 1, "unknown image"),
        (["--image", "ezpz", "--no-launch", "true"], 2, "leaves no launch"),
        (["--image", "ezpz", "--fabric", "requier", "true"], 1, "did you mean require"),
        (["job.sh"], 1, "no script job.sh"),
        (["--mem", "8", "true"], 1, "with its unit"),
        (["--array", "3-1", "true"], 1, "does not rise"),
        (["--dependency", "afterok:x", "true"], 1, "names no job"),
        (["--directive", "-q a\n#PBS -V", "true"], 1, "is no option"),
        (["--requeue", "--", "true"], 1, "is an option of slurm"),
        (["--max-jobs", "2", "-a", "0-3", "true"], 2, "exclude each other"),
        (["-t", "00:01:00", "--warn-before", "60", "true"], 2, "ask for less"),
    ],
)
def test_what_would_fail_in_the_queue_is_refused_before(words, status, message):
    assert message in refusal("submit", "--scheduler", "pbs", "--dry-run", *words, status=status)


@pytest.fixture
def pbs(tmp_path):
    (tmp_path / "nodes").write_text("n1 4\nn2 4\n")
    os.environ.update(PBS_STAND_IN=str(tmp_path), PATH=f"{STAND_INS}/pbs:{os.environ['PATH']}")
    return ["submit", "--scheduler", "pbs", "--env", "true", "--no-launch"]


def test_pbs_gives_two_nodes_and_defaults_that_it_does_not_know_are_left_out(pbs):
    result = ezpz(*pbs, "-N", 2, "true")
    assert "(n1:ncpus=1)+(n2:ncpus=1)" in run("qstat", "-xfw", result.stdout.split()[-1]).stdout
    assert "default --queue" in result.stderr and "default --filesystems" in result.stderr
    (saved,) = Path().glob(".ezpz-submit-*.sh")
    assert result.stdout.startswith(saved.read_text())

    Path("job.sh").write_text("#PBS -l place=pack\n")
    assert "scatter" not in ezpz(*pbs, "-N", 2, "--dry-run", "job.sh").stdout
    Path("job.sh").write_text("true\n")
    assert ezpz(*pbs, "--dry-run", "-l", "select=1", "job.sh").stdout == "qsub -l select=1 job.sh\n"
    assert "-l place=scatter" in ezpz(*pbs, "-N", 2, "--dry-run", "job.sh").stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-q", "debug"], "(qsub: Unknown queue); correct --queue"),
        (["--site", "sunspot"], "Resource_List.filesystems); pass --filesystems ''"),
        (["-t", "48:00:00"], "resource limits); ask for fewer --nodes or less --time"),
        (["--gpus-per-node", 1], "(qsub: Unknown resource: ngpus); this PBS counts no GPUs"),
        (["--mem", "900G"], "and ask for less --mem"),
        (["--dependency", "singleton"], "PBS has no --dependency singleton"),
        (["--dependency", "afterok:9999"], "PBS knows no job 9999"),
        (["--job-name", "a:b"], "illegal -N value); choose a --job-name"),
        (["-N", 3], "for ever (Can Never Run: Not enough total nodes available); `qdel 0.n1`"),
    ],
)
def test_each_of_the_refusals_of_pbs_has_its_own_remedy(pbs, words, message):
    assert message in ezpz(*pbs, *words, "true", status=1).stderr.splitlines()[-1]


def test_a_queue_with_no_room_for_a_successor_is_refused_at_once(pbs, tmp_path):
    configure_pbs(tmp_path, queues={"workq": {"max_queued": "[u:PBS_GENERIC=1]"}})
    assert "workq allows one job" in refusal(*pbs[:-1], "--max-jobs", 2, "true")
    assert not run("qselect").stdout


def test_pbs_is_asked_once_and_its_silence_ends_no_run(pbs, tmp_path):
    def states():
        Path("requests").write_text("")
        listed = json.loads(ezpz("runs", "--json").stdout)
        return sorted(one["state"] for one in listed), len(
            Path("requests").read_text().splitlines()
        )

    line = [*pbs, "-q", "workq", "--filesystems", "", "--directive=-h", "true"]
    first, second = (ezpz(*line).stdout.split()[-1] for _ in range(2))
    assert states() == (["queued"] * 2, 1)
    Path("breaks-off").touch()
    assert states()[0] == ["unknown"] * 2
    error = refusal("runs", "cancel", first, env={"EZPZ_SCHEDULER_TIMEOUT": 0.1})
    assert "is not cancelled: PBS does not answer" in error
    Path("breaks-off").unlink()
    Path("down").write_text("2")
    for job in (first, second):
        assert "Cancelled" in ezpz("runs", "cancel", job).stdout
    assert states() == (["cancelled"] * 2, 0)


def test_any_words_survive_the_job_script():
    rng = random.Random(1)
    for _ in range(40):
        words = ["".join(rng.choices([*AWKWARD_WORDS, *"#!'\"\\", "\r\n"], k=3)) for _ in range(4)]
        command = ["printf", "%s\\0", *words]
        text = batch.job_script(PBS, {}, [], [], command, Path("run"))
        Path("job").write_text(re.sub(r"\nexec .* --part-of run -- ", "\nexec ", text, count=1))
        output = subprocess.run(["bash", "job"], capture_output=True, check=True).stdout
        assert output.decode().split("\0")[:-1] == words and "\r" not in text


def test_what_a_job_asks_for_becomes_directives():
    line = "--gpus-per-node=4 --mem 8G -C x --requeue --array=0-3 --signal=B:USR1@300 -c 8"
    lines = script("--scheduler", "slurm", *line.split(), "--", "true")
    wanted = {"--gpus-per-node=4", "--mem=8G", "--constraint=x", "--requeue", "--array=0-3"}
    wanted |= {"--signal=B:USR1@300", "--cpus-per-task=8", "--ntasks-per-node=4"}
    assert wanted <= {line.removeprefix("#SBATCH ") for line in lines}
    assert lines[-1] == "exec ezpz launch --part-of RUN -- true"

    line = "-N2 --gpus-per-node 4 --mem 8G -c 8 -a 0-3 --dependency 7 -l place=free"
    lines = script("--scheduler", "pbs", *line.split(), "--", "true")
    wanted = {"-l select=2:ncpus=32:ngpus=4:mem=8gb", "-J 0-3", "-W depend=afterok:7"}
    assert wanted <= {line.removeprefix("#PBS ") for line in lines}
    assert [line for line in lines if "place" in line] == ["#PBS -l place=free"]


@pytest.mark.parametrize(
    ("words", "seconds"),
    [("", None), ("--max-jobs 3", 300), ("--max-jobs 3 -t 00:08:00", 120), ("--warn-before 9", 9)],
)
def test_when_the_warning_comes(words, seconds):
    last = script("--scheduler", "pbs", *words.split(), "--", "true")[-1]
    assert f"--warn-before {seconds} " in last if seconds else "--warn-before" not in last


@pytest.mark.parametrize("kind", ["conda", "folder", "none yet"])
def test_a_job_has_the_python_of_its_submission_whatever_its_login_shell_does(kind):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        os.environ.pop(name, None)
    prefix = Path("conda" if kind == "conda" else ".venv").absolute()
    if kind == "conda":
        os.environ["CONDA_PREFIX"] = str(write_program(prefix / "bin/python3", "").parents[1])
    elif kind == "folder":
        run(sys.executable, "-m", "venv", "--without-pip", prefix)
    lines = JobSetup.choose(None, has_image=False).lines(None)
    if kind == "none yet":
        run(sys.executable, "-m", "venv", "--without-pip", prefix)
    script = f"PATH=/usr/bin:/bin\n{lines}\ncommand -v python3"
    wanted = sys.prefix if kind == "none yet" else prefix
    assert run("bash", "-c", script).stdout == f"{wanted}/bin/python3\n"
    if kind != "none yet":
        shutil.rmtree(prefix)
        assert not run("bash", "-c", script, status=1).stdout
