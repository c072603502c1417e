"""Broadcasts on a real cluster whose links are slow enough for things to go wrong midway."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from support import CLUSTER, EZPZ, ROOT, command_line, heavy, need, run, wait_for

from ezpz.common.commands import find_program

NAME, NODES = f"{CLUSTER}-yeet", 7
HOSTS = [f"n{number + 1}" for number in range(NODES)]
DATA = os.urandom(24 << 20)
STATE = "/tmp/to/.ezpz-yeet-0/blob"
LOCKS = Path("/proc/locks")
RELAY, CHILD = "n3", "n5"


class Cluster:
    script = ("env", f"TESTCLUSTER_NAME={NAME}", str(ROOT / "ci/testcluster"))

    def __init__(self):
        self.started = []

    def on(self, host, *argv):
        return run(*self.script, "run", host, *argv)

    def path(self, host, path="/tmp/to/blob"):
        return Path(f"/proc/{Path(f'/var/tmp/{NAME}/{host}.pid').read_text().strip()}/root{path}")

    def start(self, launcher, *arguments, before=""):
        Path("hosts").write_text("\n".join(HOSTS))
        job = (
            ["salloc", "--quiet", f"-N{NODES}"] if launcher == "srun" else ["env", "HOSTFILE=hosts"]
        )
        script = ["sh", "-c", f'{before}\necho $$ >pid; exec "$@"', "sh"]
        yeet = [EZPZ, "yeet", "blob", "--dst", "/tmp/to", "--json", "--launcher", launcher]
        argv = [*self.script, "run", "n1", *job, *script, *yeet, *arguments]
        with Path("out").open("w") as out, Path("err").open("w") as err:
            self.started.append(
                subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
            )

    def finish(self, status=0):
        assert self.started[-1].wait(120) == status, Path("err").read_text()
        return json.loads(Path("out").read_text() or "{}")

    def wait_until_midway(self, host):
        partial = self.path(host, f"{STATE}/partial")
        wait_for(lambda: partial.exists() and partial.stat().st_blocks * 512 > len(DATA) / 5)

    def agents(self, host):
        found = []
        for pid in run("ip", "netns", "pids", f"{NAME}-{host}").stdout.split():
            with contextlib.suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                found += [int(pid)] if "ezpz.node.agent" in words[:5] else []
        return found

    def cut(self, host):
        return f"nsenter --net=/run/netns/{NAME}-switch ip link set port{host[1:]} down"

    def slow_down(self, host, rate):
        port = f"port{host[1:]}"
        line = f"tc -n {NAME}-switch qdisc change dev {port} root tbf rate {rate} burst 256kb"
        run(*line.split(), "latency", "50ms")

    @contextlib.contextmanager
    def holding_back(self, hosts):
        """Their agents wait, as they do for another job that stages the same target."""
        with contextlib.ExitStack() as stack:
            for host in hosts:
                (state := self.path(host, STATE)).mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((state / "lock").open("a")), fcntl.LOCK_EX)
            yield

    def is_held_back(self, host):
        lock = self.path(host, f"{STATE}/lock").stat()
        name = f" {os.major(lock.st_dev):02x}:{os.minor(lock.st_dev):02x}:{lock.st_ino} "
        return any("->" in line and name in line for line in LOCKS.read_text().splitlines())

    def holders(self):
        return [h for h in HOSTS if self.path(h).exists() and self.path(h).read_bytes() == DATA]


@pytest.fixture
def cluster(shared, monkeypatch):
    need(os.getuid() == 0 and find_program("salloc"), "root and Slurm, for the test cluster")
    monkeypatch.chdir(tempfile.mkdtemp(dir=shared))
    Path("blob").write_bytes(DATA)
    cluster = Cluster()
    run(*cluster.script, "down")
    try:
        run(*cluster.script, "up", NODES, "80mbit", env={"TESTCLUSTER_SHARE": ROOT})
        yield cluster
    finally:
        run(*cluster.script, "down")
        for process in cluster.started:
            process.wait()


def others(host):
    return [other for other in HOSTS if other != host]


@pytest.mark.parametrize(
    ("launcher", "via"),
    [("srun", "tcp"), heavy("ssh", "tcp"), heavy("srun", "mpi"), ("hydra", "mpi")],
)
def test_every_node_gets_it_from_one_read_and_then_is_warm(cluster, launcher, via):
    # Any launcher starts nodes unevenly, and TCP does not wait for the source's own node.
    gated = HOSTS if via == "tcp" else []
    with cluster.holding_back(reversed(gated)):  # So n1 is let go first.
        cluster.start(launcher, "--via", via)
        wait_for(lambda: all(cluster.is_held_back(host) for host in gated))
    cold = cluster.finish()
    assert (cold["via"], cluster.holders(), cold["slow"]) == (via, HOSTS, {})
    assert cold["bytes_read"] < 1.2 * len(DATA)
    for host in HOSTS:
        counters = cluster.on(host, "cat", "/proc/net/dev").stdout.partition("eth0:")[2].split()
        assert int(counters[8]) < 1.3 * len(DATA), f"{host} sent more than one copy"
    cluster.start(launcher, "--via", via)
    warm = cluster.finish()
    assert (warm["warm"], warm["bytes_read"]) == (HOSTS, 0)


@pytest.mark.heavy
def test_the_source_is_read_twice_if_its_own_node_is_late(cluster):
    with cluster.holding_back(["n1"]):
        cluster.start("srun")
        cluster.wait_until_midway(RELAY)
    assert cluster.finish()["bytes_read"] / len(DATA) == pytest.approx(2, abs=0.2)
    assert cluster.holders() == HOSTS


@pytest.mark.heavy
def test_tcp_finishes_when_mpi_cannot_start(cluster):
    cluster.start("openmpi", "--via", "mpi")  # The venv's MPICH aborts under it.
    assert cluster.finish()["via"] == "tcp" and cluster.holders() == HOSTS
    assert "so TCP did the rest" in Path("err").read_text()


@pytest.mark.parametrize("launcher", ["srun", "hydra"])
@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        ("killed", "its agent died"),
        heavy("cut off", "stopped answering"),
        heavy("dead from the start", "unreachable"),
        ("disk fills up", "No space left"),
    ],
)
def test_a_relay_that_fails_is_routed_around(cluster, launcher, mishap, reason):
    if mishap == "disk fills up":
        cluster.on(RELAY, "sh", "-c", "mkdir /tmp/to; mount -t tmpfs -o size=30m tmpfs /tmp/to")
    is_dead = mishap == "dead from the start"
    cluster.start(launcher, "--min-success-nodes", "6", before=cluster.cut(RELAY) * is_dead)
    if not is_dead:
        cluster.wait_until_midway(RELAY)
    if mishap == "killed":
        os.kill(*cluster.agents(RELAY), signal.SIGKILL)
    elif mishap == "cut off":
        run("sh", "-c", cluster.cut(RELAY))
    elif mishap == "disk fills up":
        cluster.on(RELAY, "sh", "-c", "head -c 30M /dev/zero >/tmp/to/filler; true")

    failed = cluster.finish()["failed"]
    assert list(failed) == [RELAY] and reason in failed[RELAY]
    assert cluster.holders() == others(RELAY) and not cluster.path(RELAY).exists()
    assert cluster.path("n1", "/tmp/to/.ezpz-yeet-failed-nodes.txt").read_text() == f"{RELAY}\n"


def test_a_slow_node_is_named_and_neither_it_nor_a_latecomer_delays_the_others(cluster):
    cluster.slow_down("n2", "4mbit")
    with cluster.holding_back(["n7"]):
        cluster.start("srun")
        wait_for(lambda: len(cluster.holders()) == NODES - 2)
    wait_for(lambda: "n2 is slow: it takes" in Path("err").read_text())
    assert cluster.holders() == others("n2")
    cluster.slow_down("n2", "80mbit")
    cluster.finish()
    assert cluster.holders() == HOSTS


@pytest.mark.heavy
@pytest.mark.parametrize("is_rotten", [False, True])
def test_a_node_that_has_it_serves_it_and_is_repaired_if_it_has_rotted(cluster, is_rotten):
    cluster.on(RELAY, EZPZ, "yeet", "blob", "--dst", "/tmp/to")
    if is_rotten:  # Unlike rot, a write to the copy would change its times.
        digests = cluster.path(RELAY, f"{STATE}/digests")
        digests.write_bytes(digests.read_bytes()[:-64] + os.urandom(64))
    Path("three").write_text("n3\nn4\nn5\n")
    with cluster.holding_back(["n4", "n5"]):
        cluster.start("srun", "--hostfile", "three")
        wait_for(lambda: cluster.agents(RELAY))
        time.sleep(2)
    result = cluster.finish()
    assert cluster.holders() == ["n3", "n4", "n5"]
    assert is_rotten or result["bytes_read"] < 1.2 * len(DATA)
    assert (f"A damaged chunk came from {RELAY}" in Path("err").read_text()) == is_rotten


@pytest.mark.heavy
def test_when_the_launcher_aborts_the_agents_are_started_again_and_resume(cluster):
    # Open MPI takes seconds to abort, in which a whole copy could arrive.
    cluster.slow_down(CHILD, "10mbit")
    cluster.start("openmpi")
    cluster.wait_until_midway(CHILD)
    for pid in run("ip", "netns", "pids", f"{NAME}-{RELAY}").stdout.split():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().strip() in ("orted", "prted"):
                os.kill(int(pid), signal.SIGKILL)
    wait_for(lambda: "Starting again" in Path("err").read_text())
    cluster.slow_down(CHILD, "80mbit")
    assert cluster.finish()["received"][CHILD] < len(DATA) and cluster.holders() == HOSTS


@pytest.mark.heavy
def test_open_mpis_ssh_to_a_node_that_is_cut_off_does_not_outlive_ezpz(cluster):
    cluster.start("openmpi", "--min-success-nodes", "6")
    cluster.wait_until_midway(RELAY)
    run("sh", "-c", cluster.cut(RELAY))
    assert list(cluster.finish()["failed"]) == [RELAY]
    pids = run("ip", "netns", "pids", f"{NAME}-n1").stdout.split()
    assert [line for line in map(command_line, pids) if line and line[0].endswith("/ssh")] == []


def test_ctrl_c_leaves_no_agent_and_the_next_run_resumes(cluster):
    cluster.start("srun")
    cluster.wait_until_midway(CHILD)
    os.kill(int(Path("pid").read_text()), signal.SIGINT)
    cluster.finish(130)
    assert not any(map(cluster.agents, HOSTS)) and not cluster.path(CHILD).exists()
    cluster.start("srun")
    assert cluster.finish()["received"][CHILD] < 0.85 * len(DATA) and cluster.holders() == HOSTS


def test_failures_are_folded_and_fatal_unless_allowed(cluster):
    for host in ("n3", "n5", "n6"):
        cluster.on(host, "sh", "-c", "mkdir /tmp/to; mount -t tmpfs -o size=1m tmpfs /tmp/to")
    cluster.start("srun", "--min-success-fraction", "0.6")
    cluster.finish(1)
    last_line = Path("err").read_text().splitlines()[-1]
    assert "4 nodes succeeded and 5 must: n[3,5-6]: 25 MB are needed" in last_line


@pytest.mark.heavy
def test_two_jobs_at_once_both_succeed(cluster):
    Path("hosts").write_text("\n".join(HOSTS))
    yeet = f"{EZPZ} yeet blob --dst /tmp/to --hostfile hosts --launcher hydra"
    cluster.on("n1", "sh", "-c", f"{yeet} & first=$!; {yeet} && wait $first")
    assert cluster.holders() == HOSTS


def test_a_broadcast_whose_copy_another_has_replaced_does_not_claim_success(cluster):
    Path("other").mkdir()
    Path("other/blob").write_text("another file of the same name")
    Path("two").write_text("n1\nn2\n")
    with cluster.holding_back(["n2"]):
        cluster.start("srun", "--hostfile", "two")
        wait_for(cluster.path("n1").exists)
        cluster.on("n1", EZPZ, "yeet", "other/blob", "--dst", "/tmp/to")
    assert cluster.finish(1)["succeeded"] == ["n2"]
    assert "n1: another broadcast replaced the copy" in Path("err").read_text()


@pytest.mark.heavy
def test_a_frozen_relay_is_routed_around(cluster):
    cluster.start("srun", "--min-success-nodes", "6")
    cluster.wait_until_midway(RELAY)
    os.kill(*cluster.agents(RELAY), signal.SIGSTOP)
    assert list(cluster.finish()["failed"]) == [RELAY] and cluster.holders() == others(RELAY)


def test_a_source_on_the_shared_file_system_is_never_replaced_by_its_own_copy(cluster):
    before = Path("blob").stat()
    cluster.start("srun", "--dst", ".")
    assert cluster.finish()["warm"] == HOSTS and Path("blob").stat().st_ino == before.st_ino
