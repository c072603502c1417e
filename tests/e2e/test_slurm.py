"""Jobs as sites' Slurm runs them: version 24.11, with cgroups, shared nodes and GPUs as GRES."""

import contextlib
import json
import os
import re
import shlex
import signal
from pathlib import Path

import pytest
from slurm_headers import random_header
from support import CLUSTER, EZPZ, heavy, run, running, wait_for, written

from ezpz.cluster.hosts import expand_hostlist

USUAL = "-N2 --ntasks-per-node=1 --gpus-per-node=4 -c 32"
# Slurm's own account of the step and the job, taken while the step runs.
REPORT = """
echo "rank $(hostname) $SLURM_CPUS_PER_TASK ${CUDA_VISIBLE_DEVICES:--}"
[ $RANK != 0 ] || { scontrol -o show step $SLURM_JOB_ID.$SLURM_STEP_ID; scontrol -d show job $SLURM_JOB_ID; }
"""  # noqa: E501


@pytest.fixture
def login(on_node):
    """Runs a command on the login node. No job is left afterwards."""
    yield lambda *words, **options: run(*on_node("login"), *words, **options)
    run(*on_node("login"), "scancel", "--user=root")
    wait_for(lambda: not run(*on_node("login"), "squeue", "--all", "--noheader").stdout, 120)


def start(login, header, script, **options):
    """Return the job's id, or nothing if sbatch refuses."""
    Path("job.sh").write_text(f"#!/bin/bash\nexport EZPZ_HOME={os.environ['EZPZ_HOME']}\n{script}")
    line = ["sbatch", "--parsable", *header.split(), "--output=%j.out", "job.sh"]
    return login(*line, **options).stdout.strip()


def output_of(login, job, seconds=120):
    wait_for(lambda: not login("squeue", "--all", "-h", "-j", job, status=None).stdout, seconds)
    print(text := Path(f"{job}.out").read_text())
    return text


def launch_line(flags=""):
    return f"{EZPZ} launch {flags} -- sh -c {shlex.quote(REPORT)}"


def ranks_in(output):
    """Return each rank's node, its CPUs, and how many GPUs it sees."""
    rows = re.findall(r"^rank (\S+) (\d+) (\S+)$", output, re.MULTILINE)
    return sorted((node, int(cpus), len(re.findall(r"\d+", gpus))) for node, cpus, gpus in rows)


@pytest.mark.parametrize(
    ("header", "flags", "nodes", "per_node", "cpus", "gpus"),
    [
        (USUAL, "", 2, 4, 8, 4),
        ("-N2 --gpus=8", "-nh 1", 1, 4, 1, 4),
        ("-N2 --gpus=8", "--claim -nh 1", 1, 4, 1, 4),
        ("--gpus=8 --ntasks-per-gpu=1", "", 2, 4, 1, 4),
        ("-N2 --ntasks-per-node=4 --gpus-per-task=1 -c 2", "", 2, 4, 2, 4),
        heavy("-N3 --gpus=12 -c 4 --no-kill", "-nh 2 --auto-retry", 2, 4, 1, 4),
        heavy(USUAL, "--gpu-bind=per_task:1", 2, 4, 8, 1),
        heavy(f"{USUAL} --gpu-bind=map_gpu:0,1,2,3", "", 2, 4, 8, 1),
        heavy("-N2 --ntasks=4 --gpus-per-node=4", "", 2, 4, 1, 4),  # 3 CPUs, and 1.
        heavy(USUAL, "-ppn 2 -c 3", 2, 2, 3, 4),
    ],
)
def test_a_header_gives_the_ranks_its_cpus_and_gpus(
    login, header, flags, nodes, per_node, cpus, gpus
):
    ranks = ranks_in(output_of(login, start(login, header, launch_line(flags))))
    assert len({node for node, *_ in ranks}) == nodes
    assert [rank[1:] for rank in ranks] == [(cpus, gpus)] * nodes * per_node


def test_a_narrower_mask_in_the_script_reaches_the_ranks(login):
    job = start(login, USUAL, f"CUDA_VISIBLE_DEVICES=2,3 {launch_line('-ppn 2')}")
    assert len(re.findall(r"^rank n\d 16 2,3$", output_of(login, job), re.MULTILINE)) == 4


def test_uneven_gpus_are_refused_in_a_submitted_job_too(login):
    job = login(EZPZ, "submit", "--gpus=6", "-o", "%j.out", "--", "true").stdout.split()[-1]
    assert "nodes have from 2 to 4 GPUs" in output_of(login, job)


@pytest.mark.heavy
def test_the_warning_moves_with_the_time_limit(login):
    script = "echo up >up; sleep 30; echo unwarned"
    job = submit(
        login, "-t", "00:01:00", "--warn-before", 40, "-o", "%j.out", "--", "sh", "-c", script
    )
    written("up")
    login("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    assert re.search("^unwarned", output_of(login, job), re.MULTILINE)


def test_salloc_on_the_login_node_tells_of_no_gpus_and_the_job_has_them(login):
    output = login("salloc", "-N2", "--gres=gpu:2", "-c6", "sh", "-c", launch_line()).stdout
    assert [rank[1:] for rank in ranks_in(output)] == [(3, 2)] * 4


@pytest.mark.heavy
def test_a_launch_from_inside_a_step_inherits_nothing_of_it(login):
    shell = "srun -n1 -N1 -c2 --gpus=1 --mem=1G --cpu-bind=cores"
    output = login("salloc", *USUAL.split(), *shell.split(), "sh", "-c", launch_line()).stdout
    assert [rank[1:] for rank in ranks_in(output)] == [(8, 4)] * 8


def starts(login, job):
    """sbatch accepts a few headers, such as `-n3 -c3 --overcommit`, that Slurm never starts."""

    def is_judged():
        row = login("squeue", "-h", "-j", job, "-o", "%T %r", status=None).stdout.split()
        return row != ["PENDING", "None"] and (row[:1] or ["over"])

    if is_stuck := wait_for(is_judged) == ["PENDING"]:
        login("scancel", job)
    return not is_stuck


def megabytes(text):
    return round(float(text[:-1]) * {"M": 1, "G": 1024}[text[-1]])


@pytest.mark.parametrize("seed", [*range(4), *map(heavy, range(4, 200))])
def test_whatever_sbatch_accepts_launches_or_is_refused_by_ezpz(login, seed):
    headers = (" ".join(random_header(f"{seed}.{attempt}")) for attempt in range(100))
    jobs = ((one, start(login, one, launch_line(), status=None)) for one in headers)
    header, job = next(pair for pair in jobs if pair[1] and starts(login, pair[1]))
    print(header)
    output = output_of(login, job, 60)
    if refusal := re.search(r"^ezpz: error: (.*)", output, re.MULTILINE):
        assert re.fullmatch(
            r"the (hosts|job's nodes) have from \d+ to \d+ .*; .*-ppn.*", refusal[1]
        )
        assert "srun:" not in output
        return

    rows = re.findall(r"^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+) GRES=(?:gpu:(\d+))?", output, re.M)
    owned = {
        node: (len(expand_hostlist(f"c[{cpus}]")), int(memory), int(gpus or 0))
        for nodes, cpus, memory, gpus in rows
        for node in expand_hostlist(nodes)
    }
    cpus, memory, gpus = zip(*owned.values(), strict=True)
    ranks = ranks_in(output)
    per_node = len(ranks) // len(owned)
    assert "Execution finished with 0" in output and per_node == (gpus[0] or per_node) > 0
    share = max(1, min(cpus) // per_node)
    assert ranks == sorted((node, share, owned[node][2]) for node in list(owned) * per_node)
    step = dict(
        pair.split("=") for pair in re.search(r"StepId=.* TRES=(\S+)", output)[1].split(",")
    )
    assert int(step["cpu"]) == sum(cpus)
    assert megabytes(step["mem"]) == pytest.approx(sum(memory), rel=0.01)


TRAIN = """
import ezpz, torch
rank = ezpz.setup_torch(seed=1)
model = ezpz.wrap_model(torch.nn.Linear(4, 1), use_fsdp=False, dtype="fp32")
optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
for _ in range(20):
    losses.append(model(torch.randn(32, 4)).square().mean())
    losses[-1].backward(), optimizer.step(), optimizer.zero_grad()
print("trained", ezpz.get_hostname(), ezpz.get_world_size(), bool(losses[-1] < losses[0] / 10))
ezpz.cleanup()
"""


@pytest.mark.heavy
def test_the_cpu_image_trains_under_torchruns_header(login):
    Path("train.py").write_text(TRAIN)
    job = start(login, USUAL, f"{EZPZ} launch --image ezpz:cpu -- python3 train.py")
    trained = re.findall(r"^trained (n\d) 8 True$", output_of(login, job, 300), re.MULTILINE)
    assert len(trained) == 8 and len(set(trained)) == 2


def submit(login, *words, **options):
    return login(EZPZ, "submit", "--env", "true", *words, **options).stdout.split()[-1]


def facts(login, job, **options):
    return json.loads(login(EZPZ, "runs", "show", "--json", job, **options).stdout)


def ended(login, job, seconds=180):
    def is_over():
        return (now := facts(login, job))["state"] not in ("queued", "running", "unknown") and now

    return wait_for(is_over, seconds)


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("--gres=gpu:4 -c 8 -- sh report.sh", [(8, 4)] * 4),
        ("--gpus-per-node 4 -c 8 -- ./torchrun report.sh", [(32, 4)]),
    ],
)
def test_submit_gives_a_rank_its_cpus_and_a_launcher_all_of_them(login, words, wanted):
    Path("report.sh").write_text(REPORT)
    Path("torchrun").symlink_to("/bin/sh")
    job = submit(login, "-o", "%j.out", "-e", "errors-%x", "-J", "mine", *words.split())
    assert [rank[1:] for rank in ranks_in(output_of(login, job))] == wanted
    logs = login(EZPZ, "runs", "logs", job).stdout
    assert "JobName=mine" in logs and Path("errors-mine").read_text() in logs


# It counts its signals, and takes longer to save than ezpz would wait if nobody had been warned.
HANDLER = """
import os, signal, sys, time
calls = []
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM):
    signal.signal(number, lambda number, _: calls.append(signal.Signals(number).name))
with open("up" + os.environ["RANK"], "w") as file:
    file.write("up")
while not calls:
    time.sleep(0.1)
time.sleep(float(sys.argv[1]))
with open("saved" + os.environ["RANK"], "w") as file:
    file.write(" ".join(calls))
"""


def start_handlers(login, header, seconds=3, prefix="exec"):
    Path("train.py").write_text(HANDLER)
    line = f"{prefix} {EZPZ} launch --image ezpz:cpu -- python3 train.py {seconds}; exit"
    job = start(login, f"-N2 --gres=gpu:2 -c2 -w n[1-2] {header}", line)
    written(*(f"up{rank}" for rank in range(4)))
    return job


def signals_heard(seconds=120):
    return written(*(f"saved{rank}" for rank in range(4)), seconds=seconds)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--signal=USR1", "SIGUSR1"),
        heavy("--signal=USR1 --full", "SIGUSR1"),
        heavy("--signal=ALRM", "SIGALRM"),
        heavy("", "SIGTERM"),
    ],
)
def test_scancel_reaches_every_rank_once(login, flags, name):
    job = start_handlers(login, "")
    login("scancel", *flags.split(), job)
    assert signals_heard() == [name] * 4
    assert ended(login, job)["state"] == "cut short"


@pytest.mark.heavy
def test_the_signal_before_the_time_limit_reaches_every_rank_once(login):
    job = start_handlers(login, "-t 60 --signal=USR1@600")
    login("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    assert signals_heard() == ["SIGUSR1"] * 4


@pytest.mark.parametrize("seconds", [3, heavy(40)])
def test_a_preemption_reaches_every_rank_once_and_leaves_it_the_whole_grace(login, seconds):
    job = start_handlers(login, "", seconds)
    login("sbatch", "-p", "urgent", "--exclusive", "-w", "n2", "-o", "/dev/null", "--wrap", "true")
    assert signals_heard() == ["SIGTERM"] * 4
    assert "Execution finished with 0" in output_of(login, job)


@pytest.mark.heavy
def test_a_script_without_exec_leaves_the_ranks_their_grace_at_the_time_limit(login):
    job = start_handlers(login, "-t 1", seconds=15, prefix="")
    assert signals_heard(180) == ["SIGTERM"] * 4
    assert ended(login, job)["state"] == "cut short"
    assert not running("python3", "train.py", "15")


def test_what_is_typed_beats_the_variables_in_every_job_and_a_hidden_job_is_not_over(login):
    env = {"SBATCH_PARTITION": "short", "SQUEUE_PARTITION": "short", "SCANCEL_PARTITION": "short"}
    job = submit(login, "-q", "hidden", "--max-jobs", 3, "--", "sleep", "6081", env=env)
    wait_for(lambda: running("sleep", "6081"))
    assert login("squeue", "--all", "-h", "-o", "%P").stdout.split() == ["hidden"] * 2
    assert facts(login, job, env=env)["state"] == "running"
    assert "Cancelled" in login(EZPZ, "runs", "cancel", job, env=env).stdout
    assert not login("squeue", "--all", "-h").stdout


def test_a_job_that_can_never_start_is_said_at_once(login):
    said = login(EZPZ, "submit", "-q", "short", "--", "true", status=1).stderr
    assert re.search(
        r"for ever \(PartitionTimeLimit\); `scancel \d+`, and ask for less --time", said
    )


def test_an_array_that_did_not_run_whole_is_not_finished(login):
    script = "[ $SLURM_ARRAY_TASK_ID = 0 ] || { echo up >up; exec sleep 600; }"
    job = submit(login, "-a", "0-3%1", "--", "sh", "-c", script)
    written("up")
    login("scancel", job)
    last = ended(login, job)
    assert last["state"] == "cut short"
    assert last["why"] == "of 4 tasks: 2 never launched, 1 finished, 1 cut short"


@contextlib.contextmanager
def controller(login, how):
    pid = int(Path(f"/var/tmp/{CLUSTER}/slurmctld.pid").read_text())
    os.kill(pid, signal.SIGSTOP if how == "frozen" else signal.SIGTERM)
    try:
        wait_for(lambda: how == "frozen" or not Path(f"/proc/{pid}/fd/0").exists())
        yield
    finally:
        if how == "frozen":
            os.kill(pid, signal.SIGCONT)
        else:
            login("sh", "-c", "/usr/sbin/slurmctld >/dev/null 2>&1")
        wait_for(lambda: "UP" in login("scontrol", "ping", status=None).stdout)


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["down", "frozen"])
def test_a_chain_outlasts_a_controller_that_does_not_answer_as_a_job_starts(login, how):
    gate = "echo up >up; until [ -e go ]; do sleep 0.1; done"
    script = "[ -e first ] && exit; trap exit USR1; echo up >first; while :; do sleep 1; done"
    line = [EZPZ, "submit", "--env", gate, "--max-jobs", 3, "--", "sh", "-c", script]
    job = login(*line).stdout.split()[-1]
    written("up")
    log = Path(f"slurm-{job}.out")
    with controller(login, how):
        Path("go").touch()
        wait_for(lambda: "will keep trying" in log.read_text(), 180)
    wait_for(lambda: "The next job is queued" in log.read_text() and Path("first").exists(), 180)
    assert len(login("squeue", "-h").stdout.splitlines()) == 2
    login("scancel", "--signal=USR1", job)
    last = ended(login, job)
    print(login(EZPZ, "runs", "logs", job).stdout)
    assert (last["state"], len(last["jobs"])) == (
        "finished",
        2,
    ) and "--account" not in log.read_text()


@pytest.mark.heavy
def test_a_run_is_unknown_and_not_cancelled_while_the_controller_is_down(login):
    job = submit(login, "--max-jobs", 3, "--", "sleep", "6082")
    wait_for(lambda: running("sleep", "6082"))
    with controller(login, "down"):
        assert facts(login, job)["state"] == "unknown"
        env = {"EZPZ_SCHEDULER_TIMEOUT": 1}
        assert "is not cancelled" in login(EZPZ, "runs", "cancel", job, env=env, status=1).stderr
    assert "Cancelled" in login(EZPZ, "runs", "cancel", job).stdout and not running("sleep", "6082")


@pytest.mark.heavy
def test_the_older_slurm_of_this_machine(old_slurm, login):
    assert not login("srun", "--version").stdout.startswith("slurm-wlm 24.11")
    ranks = ranks_in(output_of(login, start(login, USUAL, launch_line())))
    assert [rank[1:] for rank in ranks] == [(8, 4)] * 8
    # With no cgroups it signals every process, the tasks among them.
    job = start_handlers(login, "")
    login("scancel", "--signal=USR1", job)
    assert signals_heard() == ["SIGUSR1"] * 4
