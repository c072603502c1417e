"""How jobs end, on real nodes in a real container, under each real launcher."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
from support import CLUSTER, EZPZ, command_line, run, started, wait_for, written

ALL_UP = "until [ -s up0 ] && [ -s up1 ] && [ -s up2 ] && [ -s up3 ]; do sleep 0.1; done"
UP = ["up0", "up1", "up2", "up3"]


def job_processes(*nodes):
    """Everything on the test cluster's nodes but their daemons."""
    listed = (run("ip", "netns", "pids", f"{CLUSTER}-{node}").stdout.split() for node in nodes)
    lines = {int(pid): command_line(pid) for pids in listed for pid in pids}
    daemons = ("slurmd", "slurmctld", ": slurmscriptd", "sshd: /usr/sbin/sshd")
    return {pid: line for pid, line in lines.items() if line and not line[0].startswith(daemons)}


def programs_on(node):
    return [line[0] for line in job_processes(node).values()]


def the_cli():
    (pid,) = (pid for pid, line in job_processes("n1").items() if line[1:2] == [EZPZ])
    return pid


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.fixture(autouse=True)
def leaves_the_nodes_clean(on_node):
    yield
    try:
        # Each mount is in the namespace of some process, so none outlives them.
        wait_for(lambda: not job_processes("n1", "n2", "n3"), 15)
    except AssertionError:
        left = job_processes("n1", "n2", "n3")
        send(left, signal.SIGKILL)  # Or the next tests would fail too.
        pytest.fail(f"still running: {left}")
    for node in ("n2", "n3"):
        assert run(*on_node(node), "sh", "-c", "ls /tmp/ezpz-0/runs; true").stdout == ""


def test_a_rank_that_exits_at_once(launch):
    result = run(*launch, "sh", "-c", "[ $RANK = 2 ] && exit 7; exec sleep 600", status=7)
    assert result.stderr.splitlines()[-1].endswith("rank 2 on n2 exited with 7")


def test_the_first_status_counts_though_the_others_end_with_their_own(launch):
    script = f"""
        trap 'echo >termed$RANK; exit 9' TERM; echo $$ >up$RANK; {ALL_UP}
        [ $RANK = 3 ] && {{ echo 'no data' >&2; exit 2; }}
        while :; do sleep 0.1; done"""
    result = run(*launch, "sh", "-c", script, status=2)
    assert result.stderr.splitlines()[-1].endswith("rank 3 on n2 exited with 2: no data")
    assert len(list(Path().glob("termed*"))) == 3


def test_a_killed_rank(launch):
    with started(*launch, "sh", "-c", "echo $$ >up$RANK; exec sleep 600") as job:
        os.kill(int(written(*UP)[2]), signal.SIGKILL)
        assert job.wait(60) == 137
    assert "rank 2 on n2 ended with 137 (SIGKILL" in Path("output").read_text().splitlines()[-1]


def test_a_hung_rank_is_told_from_those_that_wait_for_it(launch):
    Path("train.py").write_text(
        """import os, time
def load_batch():
    time.sleep(600)
def wait_for_the_others():
    time.sleep(600)
load_batch() if os.environ["RANK"] == "3" else wait_for_the_others()"""
    )
    errors = run(*launch, "--timeout", 6, "python3", "train.py", status=124).stderr
    assert errors.count("line 5 in wait_for_the_others") == errors.count("in load_batch") == 1
    assert "3 ranks (0-2) on n[1-2]:" in errors
    assert errors.splitlines()[-1].endswith("the odd one out is rank 3 on n2")


@pytest.mark.parametrize("filled", ["0", "64K"], ids=["no room for a CA bundle", "no room at all"])
def test_a_node_with_a_full_tmp_is_named(job, on_node, small_image, filled):
    runs, bundle = "/tmp/ezpz-0/runs", Path("bundle.pem").absolute()
    bundle.write_text("x" * 100_000)
    mount = f"mkdir -p {runs} && mount -t tmpfs -o size=64k tmpfs {runs}"
    run(*on_node("n2"), "sh", "-c", f"{mount} && head -c {filled} /dev/zero >{runs}/filler")
    line = [EZPZ, "launch", "--image", f"{small_image}.sif", "-ppn", 2, "touch", "ran"]
    try:
        errors = run(*job("slurm"), *line, env={"SSL_CERT_FILE": bundle}, status=1).stderr
    finally:
        run(*on_node("n2"), "umount", "--lazy", runs)
    assert "n2: no space is left in /tmp; free some" in errors.splitlines()[-1]
    assert not Path("ran").exists()


def test_ctrl_c(launch):
    script = (
        "trap 'echo $RANK >saved$RANK; exit 130' INT; echo $$ >up$RANK; while :; do sleep 0.1; done"
    )
    with started(*launch, "sh", "-c", script) as job:
        written(*UP)
        os.kill(the_cli(), signal.SIGINT)
        assert job.wait(60) == 130
    assert len(list(Path().glob("saved*"))) == 4


def test_kill_9_of_ezpz_with_ranks_that_resist(launch):
    script = "trap '' TERM; (setsid sleep 600 &); echo $$ >up$RANK; exec sleep 600"
    with started(*launch, "sh", "-c", script):
        written(*UP)
        wait_for(lambda: programs_on("n2").count("sleep") == 4)
        assert any("squashfuse" in name for name in programs_on("n2"))
        os.kill(the_cli(), signal.SIGKILL)
        wait_for(lambda: not job_processes("n1", "n2"), 15)


HANDLER = """
import os, signal, sys, time
calls = []
def save(number, _):
    calls.append(number)
    time.sleep(2)  # Long enough for the launcher to die, and for a second signal to come.
    assert "numpy" not in sys.modules
    import numpy
    print("saved", numpy.arange(3).sum(), "after", len(calls), "signal")
    sys.exit()
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, save)
with open("up" + os.environ["RANK"], "w") as file:
    file.write(os.environ.get("SLURM_JOB_ID", "-"))
time.sleep(600)
"""


@pytest.mark.parametrize("name", ["TERM", "USR1"])
def test_a_signal_to_every_process_leaves_the_image_mounted(launch, launcher, on_node, name):
    Path("train.py").write_text(HANDLER)
    line = [*launch, "python3", "train.py"]
    if launcher == "srun":  # Slurm's own signals: to the batch script too, at a time limit.
        batch = " ".join(["exec", *line[line.index(EZPZ) :]])
        line = [*on_node("n1"), "sbatch", "-N2", "-wn[1-2]", "--output=batch", "--wrap", batch]
    with started(*line):
        job_id = written(*UP)[0]
        if launcher == "srun":
            run(*on_node("n1"), "scancel", *["--signal=USR1"] * (name == "USR1"), job_id)
        else:
            send(job_processes("n1", "n2"), signal.Signals[f"SIG{name}"])
        file = Path("batch" if launcher == "srun" else "output")
        wait_for(lambda: "Executing finished" in file.read_text())
    output = file.read_text()
    assert output.count("saved 3 after 1 signal") == 4, output
    assert "Execution finished with 0" in output


TRAIN = """
import pathlib, socket, time, ezpz, torch
rank = ezpz.setup_torch()
torch.manual_seed(0)
model = ezpz.wrap_model(torch.nn.Linear(4, 1), use_fsdp=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
first = ezpz.load_checkpoint("saved", model, optimizer)
for step in range(first, 6):
    loss = model(torch.arange(4.0) * (rank + 1) / (step + 4)).square().mean()
    loss.backward(), optimizer.step(), optimizer.zero_grad()
    print(f"rank {rank} on {socket.gethostname()} step={step} loss={loss.item()!r}")
    if step == 2:
        ezpz.save_checkpoint("saved", model, optimizer, step=3)
    if step == 4 and not first:
        pathlib.Path(f"up{rank}").write_text("now")
        time.sleep(600 * rank)
ezpz.cleanup()
"""


def test_a_spare_replaces_a_lost_node_and_training_resumes(launch_in, on_node):
    Path("train.py").write_text(TRAIN)
    port = ["ip", "-n", f"{CLUSTER}-switch", "link", "set", "port2"]
    line = [*launch_in(3), "-nh", 2, "--auto-retry", "python3", "train.py"]
    with started(*line, env={"EZPZ_RETRY_DELAY": "0.1", "EZPZ_NODE_TIMEOUT": "10"}) as job:
        written("up0", "up1")
        try:
            # As when its power fails: nobody is told.
            run(*port, "down")
            for number in (signal.SIGSTOP, signal.SIGKILL):
                send(job_processes("n2"), number)
            run(*on_node("n2"), "rm", "-r", "/tmp/ezpz-0/runs")
            wait_for(lambda: "FAILOVER STOP" in Path("output").read_text(), 180)
        finally:
            run(*port, "up")
        assert job.wait(120) == 0
    output = Path("output").read_text()
    assert "lost n2" in output and "FAILOVER STOP: success" in output
    (folder,) = Path("logs").glob("failover-*")
    assert written(folder / "bad_nodes.txt", folder / "active.hostfile") == ["n2", "n1\nn3"]

    def losses(attempt):
        lines = (folder / f"attempt-{attempt}.log").read_text().splitlines()
        return [line.partition(" step=")[2] for line in lines if "] rank 1 on" in line]

    # The steps after the checkpoint ran twice, with the same losses.
    assert losses(2)[:2] == losses(1)[3:] and len(losses(2)) == 3
