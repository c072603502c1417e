"""Runs that cross jobs and launches that share one, on the real Slurm and the stand-in for PBS."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest
from example_runs import Results
from mlflow_server import mlflow_server
from records import stand_in_sif
from support import (
    BIN,
    CLUSTER,
    EZPZ,
    ROOT,
    ezpz,
    heavy,
    pbs_on_this_machine,
    run,
    running,
    wait_for,
)

pytestmark = pytest.mark.timeout(1500)

STEPS = 300
TRAIN = ["-m", "ezpz.examples.fsdp_tp", "--train-iters", STEPS, "--seed", 1]
TRAIN += "--dim 32 --n-layers 2 --n-heads 4 --n-kv-heads 2 --seq-len 32".split()  # noqa: SIM905
# The last evaluation cannot be resumed, so its few batches must fit into one short job.
TRAIN += ["--batch-size", 17]


class Chain:
    def __init__(self, login, *words, program=(EZPZ,)):
        self.login = login
        said = run(*login, *program, "submit", "-q", "", *words, timeout=600).stderr
        self.id = re.search(r"this is the run (\w+)", said)[1]

    def ask(self, *words):
        return run(*self.login, EZPZ, "runs", *words, self.id, status=None).stdout

    def facts(self):
        return json.loads(self.ask("show", "--json"))

    def until(self, condition, seconds=600):
        def holds():
            time.sleep(1)
            return condition(facts := self.facts()) and facts

        try:
            return wait_for(holds, seconds)
        finally:
            print(self.ask("logs")[-8000:], self.ask("show"))

    def end(self):
        return self.until(lambda facts: facts["state"] not in ("queued", "running"))


def queue(on_node):
    return run(*on_node("n1"), "squeue", "--noheader").stdout


def lose(node):
    """End what the job has there, with no notice."""
    for pid in run("/usr/bin/env", "ip", "netns", "pids", f"{CLUSTER}-{node}").stdout.split():
        with contextlib.suppress(OSError):
            if b"SLURM_JOB_ID=" in Path(f"/proc/{pid}/environ").read_bytes():
                os.kill(int(pid), signal.SIGKILL)


MLFLOW_RUNS = """
import json, sys, mlflow
client = mlflow.MlflowClient(sys.argv[1])
runs = client.search_runs([one.experiment_id for one in client.search_experiments()])
histories = [client.get_metric_history(run.info.run_id, "loss/local") for run in runs]
print(json.dumps([[point.step for point in history] for history in histories]))
"""


@pytest.mark.heavy
@pytest.mark.parametrize("scheduler", ["slurm", "pbs"])
def test_a_run_crosses_jobs_and_ends_like_an_unbroken_one(scheduler, on_node, job, request):
    login = on_node("n1")
    run(
        *job("slurm"),
        EZPZ,
        "launch",
        "--image",
        "ezpz:cpu",
        *TRAIN,
        "--outdir",
        "whole",
        timeout=600,
    )
    # The tracker's server is on n1, so that node cannot be lost.
    own = ["--directive", "--exclude=n1", "--no-requeue"]
    if scheduler == "pbs":
        own = request.getfixturevalue("pbs") and ["--filesystems", ""]
    with mlflow_server(Path.cwd(), "10.77.0.1", login) as server:
        line = ["--scheduler", scheduler, "-N2", "-t", "00:01:00", "--max-jobs", 20, *own]
        line += ["--warn-before", 35, "--image", "ezpz:cpu", "-x", "EZPZ_TRACKER_BACKENDS=mlflow"]
        line += ["-x", f"MLFLOW_TRACKING_URI={server.uri}", *TRAIN, "--ckpt-dir", "saved"]
        line += ["--save-interval", 25]
        chain = Chain(login, *line)
        request.addfinalizer(lambda: chain.ask("cancel"))  # Or a failure slows the later tests.
        first = chain.until(lambda facts: len(facts["records"]) > 1)
        chain.until(lambda facts: (facts["last_step"] or 0) > (first["last_step"] or 0) + 30)
        host = json.loads(Path(first["records"][1]).read_text())["process"]
        if scheduler == "slurm":
            node = ["scontrol", "update", f"NodeName={host['host']}"]
            lose(host["host"])
            run(*login, *node, "State=DOWN", "Reason=test")
            request.addfinalizer(lambda: run(*login, *node, "State=RESUME", status=None))
        else:
            os.kill(host["pid"], signal.SIGKILL)
        facts = chain.end()
        (logged,) = json.loads(run(*login, BIN / "python", "-c", MLFLOW_RUNS, server.uri).stdout)
    assert facts["state"] == "finished" and len(facts["jobs"]) >= 3 and not queue(on_node)
    outcomes = [json.loads(Path(file).read_text())["outcome"] for file in facts["records"]]
    assert outcomes[0]["cut_short_by"] == "SIGUSR1" and outcomes[1] is None
    (journal,) = facts["metrics"]
    chained, whole = Results(Path(journal).parent), Results("whole")
    assert chained.losses == whole.losses and chained.result == whole.result
    assert len(set(logged)) == STEPS and len(list(Path("outputs").glob("*/*"))) == 1
    ezpz("report", chain.id, "whole", "--metric", "loss")
    assert "config.ckpt_dir" in Path("comparison/comparison.md").read_text()


@pytest.mark.heavy
def test_lightning_requeues_its_own_job(on_node, builds_here):
    shutil.copytree(ROOT / "tests/projects/lightning", ".", dirs_exist_ok=True)
    ezpz("init", "--vendor", "cpu")
    alone = ezpz("launch", "--image", ".", "python3", "long.py", 1, timeout=900).stdout
    Path("steps").unlink()
    shutil.rmtree("checkpoints")
    line = ["-N2", "-t", "00:02:00", "--max-jobs", 8, "--warn-before", 85, "--image", "."]
    chain = Chain(on_node("n1"), *line, "--", "python3", "long.py", 2)

    def has_ended(facts):
        # Slurm holds a requeued job back for two minutes.
        now = ["scontrol", "update", f"JobId={facts['jobs'][0]}", "StartTime=now"]
        run(*on_node("n1"), *now, status=None)
        return facts["state"] not in ("queued", "running")

    facts = chain.until(has_ended)
    assert facts["state"] == "finished" and len(facts["jobs"]) == 1 < len(facts["records"])
    steps = list(map(int, Path("steps").read_text().split()))
    assert steps == list(range(1, 151)) and not queue(on_node)
    weights = [float(re.search(r"WEIGHT (\S+)", text)[1]) for text in (alone, chain.ask("logs"))]
    assert weights[1] == pytest.approx(weights[0], rel=1e-5)


def test_a_crash_is_not_submitted_again_and_the_code_is_as_it_was_submitted(on_node):
    Path("crash.py").write_text("raise SystemExit('as submitted')")
    line = ["--max-jobs", 5, "--hold", "--image", "ezpz:cpu", "--", "python3", "crash.py"]
    chain = Chain(on_node("n1"), *line)
    Path("crash.py").write_text("print('edited')")
    run(*on_node("n1"), "scontrol", "release", *chain.facts()["jobs"])
    facts = chain.end()
    assert (facts["state"], len(facts["jobs"])) == ("failed", 1) and "as submitted" in facts["why"]
    assert "the next is queued" in chain.ask("logs") and not queue(on_node)


@pytest.mark.parametrize("scheduler", ["slurm", pytest.param("pbs", marks=pytest.mark.heavy)])
def test_cancel_leaves_nothing(scheduler, on_node, request):
    if scheduler == "pbs":
        request.getfixturevalue("pbs")
    line = ["--scheduler", scheduler, "-N2", "--max-jobs", 5, "--image", "ezpz:cpu"]
    chain = Chain(on_node("n1"), *line, "--", "sleep", "6071")
    wait_for(lambda: len(running("sleep", "6071")) == 2, 120)
    assert len(chain.facts()["jobs"]) == 2 and "Cancelled" in chain.ask("cancel")
    assert chain.facts()["state"] == "cancelled" and not queue(on_node)
    assert not running("sleep", "6071")


@pytest.mark.heavy
def test_a_node_that_cannot_submit_says_so_at_the_start(on_node, pbs):
    Path("pbs/login-only").touch()
    line = ["--scheduler", "pbs", "--max-jobs", 2, "--image", "ezpz:cpu", "--", "echo", "trained"]
    chain = Chain(on_node("n1"), *line)
    assert chain.end()["state"] == "finished"
    assert re.search(r"The next job is not queued yet.*^trained", chain.ask("logs"), re.S | re.M)


def test_eight_launches_never_share_a_node_and_a_killed_one_gives_its_share_back(job):
    alone = 'mkdir "on-$(hostname)" && sleep 2 && rmdir "on-$(hostname)" && hostname'
    launch = f"{EZPZ} launch --claim --image ezpz:cpu"
    script = f"""
        {launch} -nh 4 sh -c 'touch up; exec sleep 6072' & first=$!
        until [ -e up ]; do sleep 0.1; done
        for n in 1 2 3 4 5 6 7 8; do {launch} -nh 1 sh -c {shlex.quote(alone)} 2>log$n & done
        until [ "$(cat log? | grep -c Waiting)" = 8 ]; do sleep 0.1; done
        kill -9 $first; wait"""
    hosts = run(*job("slurm", 4), "sh", "-c", script).stdout.split()
    assert len(hosts) == 8 and set(hosts) == {"n1", "n2", "n3", "n4"}
    assert not running("sleep", "6072")


@pytest.mark.heavy
def test_without_claim_a_line_suggests_it(job):
    launch = f"{EZPZ} launch -nh 1 sh -c"
    script = f"""
        {launch} 'touch up; until [ -e over ]; do sleep 0.1; done' &
        until [ -e up ]; do sleep 0.1; done
        {launch} 'touch over'; wait"""
    assert run(*job("slurm"), "sh", "-c", script).stderr.count("with --claim") == 1


# With either program below, the loss depends on every one of these files.
PROJECT = {
    "ezpz.toml": 'vendor = "cpu"\nenv = { SCALE = "2" }\n',
    "run.sh": '. ./steps.sh\ncd "$(dirname "$0")"\nexec python3 train.py "$STEPS"\n',
    "steps.sh": "STEPS=30\n",
    "config.json": '{"lr": 0.01}',
    "data/rows.csv": "1,2\n3,4\n5,7\n",
    "logs/__init__.py": "WIDTH = 8\n",
    "checkpoints/state.yaml": "jobs: 0",
}
# Each of the two waits for a signal at the steps in PAUSES, and then saves and ends.
WITH_NUMPY = """
import json, os, signal, sys, time
from pathlib import Path
import logs, numpy

rank, signals = int(os.environ["RANK"]), []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: signals.append(number))
lr, saved = json.load(open("config.json"))["lr"], Path(f"checkpoints/{rank}.json")
start, weight = json.loads(saved.read_text()) if saved.exists() else (0, 1 / logs.WIDTH)
if rank == 0:
    state = Path("checkpoints/state.yaml")
    Path("new").write_text(f"jobs: {int(state.read_text().split()[1]) + 1}")
    os.replace("new", state)
for step in range(start, int(sys.argv[1])):
    x, y = numpy.loadtxt("data/rows.csv", delimiter=",").T
    error = weight * (x + rank) * int(os.environ["SCALE"]) - y
    weight -= lr * (error * x).mean()
    if str(step) in os.environ.get("PAUSES", "").split():
        Path(f"at-{step}-{rank}").touch()
        while not Path(f"at-{step}-{1 - rank}").exists():
            time.sleep(0.1)
        Path(f"paused-{step}").touch()
        while not signals:
            time.sleep(0.1)
        saved.write_text(json.dumps([step + 1, weight]))
        break
else:
    print("loss", rank, repr((error**2).mean()), os.environ["EZPZ_IMAGE_SHA256"], flush=True)
"""
WITH_TORCH = """
import json, os, sys, time
from pathlib import Path
import ezpz, logs, numpy, torch

rank = ezpz.setup_torch(seed=1)
layers = torch.nn.Linear(1, logs.WIDTH), torch.nn.Linear(logs.WIDTH, 1)
model = ezpz.wrap_model(torch.nn.Sequential(*layers), dtype="fp32")
optimizer = torch.optim.AdamW(model.parameters(), json.load(open("config.json"))["lr"])
start = ezpz.load_checkpoint("checkpoints", model, optimizer)
if rank == 0:
    state = Path("checkpoints/state.yaml")
    Path("new").write_text(f"jobs: {int(state.read_text().split()[1]) + 1}")
    os.replace("new", state)
for step in range(start, int(sys.argv[1])):
    rows = torch.tensor(numpy.loadtxt("data/rows.csv", delimiter=",")).float()
    loss = (model(rows[:, :1] + rank) * int(os.environ["SCALE"]) - rows[:, 1:]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if str(step) in os.environ.get("PAUSES", "").split():
        ezpz.should_stop()
        Path(f"paused-{step}").touch()
        while not ezpz.should_stop():
            time.sleep(0.1)
        ezpz.save_checkpoint("checkpoints", model, optimizer, step=step + 1)
        break
else:
    print("loss", rank, repr(loss.item()), os.environ["EZPZ_IMAGE_SHA256"], flush=True)
ezpz.cleanup()
"""


@pytest.mark.parametrize("train", [WITH_NUMPY, heavy(WITH_TORCH)], ids=["numpy", "torch"])
def test_a_run_outlives_edits_a_rebuild_a_preemption_and_scancel(
    train, on_node, job, store, request
):
    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)

    def pause_at(step):
        is_there = Path(f"paused-{step}").exists
        chain.until(lambda facts: is_there() or facts["state"] not in ("queued", "running"), 240)
        assert is_there()

    def losses(output):
        return sorted(re.findall(r"^loss .*", output, re.MULTILINE))

    login, image = on_node("n1"), store.resolve("ezpz:cpu")
    line = ["--image", "ezpz", "--", "bash", "run.sh"]
    submitted = PROJECT | {"train.py": train}
    write(submitted)
    unbroken = losses(run(*job("slurm"), EZPZ, "launch", "-ppn", 1, *line).stdout)
    write(submitted)
    chain = Chain(login, "-N2", "-w", "n[1-2]", "--max-jobs", 3, "--hold", "-xPAUSES=9 19", *line)
    request.addfinalizer(lambda: chain.ask("cancel"))
    request.addfinalizer(lambda: store.tag(image.sha256, "ezpz:cpu"))
    rebuilt = store.add(stand_in_sif(Path("new.sif"), vendor="cpu"), "ezpz:cpu")
    request.addfinalizer(lambda: store.remove(rebuilt.sha256))
    write(dict.fromkeys(submitted.keys() - {"data/rows.csv"}, "edited"))
    run(*login, "scontrol", "release", *chain.facts()["jobs"])

    pause_at(9)
    shutil.rmtree("data")
    urgent = ["-p", "urgent", "--exclusive", "-w", "n2", "-o", "/dev/null", "--wrap", "true"]
    run(*login, "sbatch", *urgent)
    pause_at(19)
    assert "needs that image" in run(*login, EZPZ, "image", "rm", image.sha256, status=1).stderr
    run(*login, "scancel", chain.facts()["jobs"][1])
    facts = chain.end()
    assert (facts["state"], len(facts["jobs"])) == ("cancelled", 2) and not queue(on_node)
    assert f"`ezpz runs resume {chain.id}`" in chain.ask("logs")

    assert "Submitted job" in chain.ask("resume") and chain.end()["state"] == "finished"
    assert losses(chain.ask("logs")) == unbroken and len(unbroken) == 2
    assert Path("checkpoints/state.yaml").read_text() == "jobs: 3"


@pytest.mark.heavy
@pytest.mark.parametrize("cause", ["wall time", "lost node"])
def test_only_a_cancellation_is_taken_for_one(cause, on_node, request):
    login = on_node("login")
    line = [
        "-N2",
        "-w",
        "n1",
        "-t",
        "00:10:00",
        "--no-requeue",
        "--warn-before",
        0,
        "--max-jobs",
        2,
    ]
    chain = Chain(login, *line, "--", "sh", "-c", "[ -e again ] || { touch up; sleep 600; }")
    request.addfinalizer(lambda: chain.ask("cancel"))
    wait_for(Path("up").exists, 120)
    time.sleep(3)  # Until the other rank too has looked.
    Path("again").touch()
    if cause == "wall time":
        run(*login, "scontrol", "update", f"JobId={chain.facts()['jobs'][0]}", "EndTime=now+2")
    else:
        node = ["scontrol", "update", "NodeName=n2"]
        run(*login, *node, "State=DOWN", "Reason=test")
        request.addfinalizer(lambda: run(*login, *node, "State=RESUME", status=None))
    facts = chain.end()
    assert (facts["state"], len(facts["jobs"])) == ("finished", 2)


WITH_NO_ENGINE = """
import ezpz.cli, ezpz.cli.submit as submit
submit.has_container_engine = lambda _: False
ezpz.cli.main()
"""


@pytest.mark.heavy
def test_an_image_that_a_job_builds_is_that_of_all_later_jobs(job_folder, store, builds_here):
    pbs_on_this_machine(Path(".pbs").absolute())  # The test cluster's nodes reach no index.
    Path("ezpz.toml").write_text('name = "later"\nvendor = "cpu"\npackages = ["einops"]\n')
    Path("run.sh").write_text(
        "python3 -c 'import einops' && echo image $EZPZ_IMAGE_SHA256\n"
        "[ -e up ] || { touch up; sleep 600; }\n"
    )
    line = ["--scheduler", "pbs", "--max-jobs", 2, "--image", ".", "--", "sh", "run.sh"]
    chain = Chain([], *line, program=[BIN / "python", "-c", WITH_NO_ENGINE])
    Path("ezpz.toml").write_text("edited")
    chain.until(lambda facts: Path("up").exists() or facts["state"] not in ("queued", "running"))
    built = store.resolve("later:cpu")
    store.add(stand_in_sif(Path("new.sif"), vendor="cpu"), "later:cpu")
    assert "needs that image" in ezpz("image", "rm", built.sha256, status=1).stderr
    run("qsig", "-s", "TERM", chain.facts()["jobs"][0])
    assert chain.end()["state"] == "finished"
    assert re.findall(r"^image (\w+)", chain.ask("logs"), re.MULTILINE) == [built.sha256] * 2
