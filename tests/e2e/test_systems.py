"""What a site adds to a launch, and the commands around one, on the test cluster."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from support import (
    AWKWARD_WORDS,
    BIN,
    CLUSTER,
    EZPZ,
    STAND_INS,
    TRAINEE,
    command_line,
    descends_from,
    ezpz,
    heavy,
    is_running,
    need,
    run,
    started,
    wait_for,
    written,
)

from ezpz.engines import find_engine

CPUS = sorted(os.sched_getaffinity(0))
AFFINITY = "$(taskset -pc $$ | grep -o '[^ ]*$')"
ALL_REDUCE = """
import socket, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
# One write, since torchrun's workers share a pipe.
print(f"rank {dist.get_rank()} {socket.gethostname()} {int(total)}\\n", end="")
dist.destroy_process_group()
"""


def lines(result):
    return sorted(result.stdout.splitlines())


def checks(result):
    return {check["name"]: check for check in json.loads(result.stdout)}


@pytest.mark.every_launcher
def test_options_mean_the_same_under_every_launcher(job, launcher):
    Path("hosts").write_text("n3\nn1\n")
    line = [EZPZ, "launch", "--launcher", launcher, "--hostfile", "hosts", "-ppn", 2]
    line += ["--line-buffer", "-x", "A=b c", "--cpu-bind", f"list:{CPUS[-1]}:{CPUS[0]}"]
    script = f"echo $RANK $(hostname) $MASTER_ADDR {AFFINITY} $A"
    result = run(*job("slurm" if launcher == "srun" else "pbs", 3), *line, "sh", "-c", script)
    # srun keeps the job's order, and Open MPI 4 starts with its own node.
    hosts = ["n3", "n1"] if launcher == "hydra" else ["n1", "n3"]
    assert lines(result) == [
        f"{rank} {hosts[rank // 2]} {hosts[0]} {CPUS[rank % 2 - 1]} b c" for rank in range(4)
    ]


def test_aurora_with_a_stand_in_for_pals(job):
    Path("site.toml").write_text(
        'extends = "aurora"\n[launch]\nranks_per_node = 2\n'
        f'cpu_bind = "list:{CPUS[-1]}:{CPUS[0]}"\n'
        '[fabric]\ndomain = ".invalid"\n'
    )
    path = f"PATH={BIN}:{STAND_INS}/pals:{os.environ['PATH']}"
    script = (
        f'echo $RANK/$WORLD_SIZE $(hostname) $MASTER_ADDR {AFFINITY} $ZE_FLAT_DEVICE_HIERARCHY "$1"'
    )
    line = [EZPZ, "launch", "--site", "site.toml", "--image", "ezpz:cpu", "--"]
    result = run(*job("pbs"), path, *line, "sh", "-c", script, "sh", ":")
    assert "(site, pbs, pals)" in result.stderr
    # The name on the fabric does not resolve here, so the ranks get one that does.
    assert lines(result) == [f"{r}/4 n{r // 2 + 1} n1 {CPUS[r % 2 - 1]} FLAT :" for r in range(4)]
    assert (
        "rank 3 on n2"
        in run(*job("pbs"), path, *line, "sh", "-c", "exit $((RANK / 3 * 7))", status=7).stderr
    )


@pytest.mark.heavy
def test_doctor_times_an_all_reduce_and_names_the_slow_node(job):
    shape = ["tc", "-n", f"{CLUSTER}-n3", "qdisc", "change", "dev", "eth0", "root", "tbf"]
    shape += ["burst", "256kb", "latency", "50ms", "rate"]
    line = [*job("slurm", 4), EZPZ, "doctor", "--image", "ezpz:cpu", "--nodes", "--json"]
    run(*job("slurm", 4), EZPZ, "yeet", "ezpz:cpu")
    run(*shape, "100mbit")
    try:
        found = checks(run(*line))
    finally:
        run(*shape, "10gbit")
    bandwidth = re.fullmatch(r"4 ranks, (\S+) GB/s, gloo over TCP", found["all_reduce"]["message"])
    assert 0 < float(bandwidth[1]) < 0.02  # Its slowest link carries 0.0125.
    assert found["odd_node"]["message"].startswith("n3: ")


@pytest.mark.heavy
def test_torchrun_runs_once_per_node(job):
    Path("train.py").write_text(ALL_REDUCE)
    line = [EZPZ, "launch", "--image", "ezpz:cpu", "-ppn", 2, "torchrun", "train.py"]
    assert lines(run(*job("slurm"), *line)) == [f"rank {r} n{r // 2 + 1} 4" for r in range(4)]


def test_two_launches_share_an_allocation(job):
    code = """
import os, pathlib, socket, sys, time
with socket.create_server(("", int(os.environ["MASTER_PORT"]))):
    pathlib.Path(sys.argv[1] + os.environ["RANK"]).touch()
    while len(list(pathlib.Path().glob("[ab][01]"))) < 4:
        time.sleep(0.1)"""
    one = f'{EZPZ} launch --image ezpz:cpu python3 -c "$0"'
    run(*job("slurm"), "sh", "-c", f"{one} a & {one} b && wait $!", code)


def test_a_master_that_cannot_be_reached_is_refused_at_once(job):
    line = [*job("pbs"), EZPZ, "launch", "touch", "ran"]
    error = run(*line, env={"MASTER_ADDR": "localhost"}, status=1).stderr.splitlines()[-1]
    assert "n2 cannot connect to rank 0" in error and not Path("ran").exists()


def submitted(on_node, *words, env=None):
    job_id = run(*on_node("n1"), EZPZ, "submit", *words, env=env).stdout.split()[-1]
    wait_for(lambda: not run(*on_node("n1"), "squeue", "--noheader", "-j", job_id).stdout, 120)
    return Path(f"slurm-{job_id}.out").read_text()


def test_submit_through_sbatch(on_node):
    code = "import json, os, sys; print(json.dumps([os.environ['MY_TOKEN'], *sys.argv[1:]]))"
    line = ["-N2", "-t", "00:05:00", "--image", "ezpz:cpu", "-ppn", 2, "-x", "MY_TOKEN=hush-hush"]
    output = submitted(on_node, *line, "--", "python3", "-c", code, *AWKWARD_WORDS)
    ranks = [json.loads(line) for line in output.splitlines() if line.startswith('["')]
    assert ranks == [["hush-hush", *AWKWARD_WORDS]] * 4
    assert "hush" not in next(Path().glob(".ezpz-submit-*.sh")).read_text()


def test_a_job_script_for_the_original_is_submitted_as_it_is(on_node):
    Path("job.sh").write_text(
        f"""#!/bin/bash
source <({EZPZ} shell-init) && ezpz_setup_env
echo $NHOSTS $NGPUS $(cat "$HOSTFILE") $(command -v ezpz)
launch sh -c 'echo on $(hostname)'"""
    )
    output = submitted(on_node, "-N", 2, "job.sh", env={"VIRTUAL_ENV": "", "CONDA_PREFIX": ""})
    assert {f"2 0 n1 n2 {EZPZ}", "on n1", "on n2"} <= set(output.splitlines())
    error = run(*on_node("n1"), EZPZ, "submit", "-q", "none", "job.sh", status=1).stderr
    assert "invalid partition" in error and "Submitted" not in error


def test_kill_reaches_every_node(job):
    with started(*job("pbs"), EZPZ, "launch", "sh", "-c", "echo $$ >up$RANK; exec sleep 6022"):
        ranks = written("up0", "up1")
        line = [*job("pbs"), EZPZ, "kill", "sleep 6022", "--all-nodes"]
        # The test cluster's nodes share their pids, so each one lists both ranks.
        assert f"n2 {ranks[1]} sleep 6022" in run(*line, "--dry-run").stdout
        run(*line)
        assert not any(map(is_running, ranks))


@pytest.mark.parametrize(
    ("flags", "trains"), [([], False), (["--fakeroot"], False), heavy([], True)]
)
def test_an_ordinary_user_on_two_nodes(on_node, flags, trains):
    os.chown(".", TRAINEE, TRAINEE)
    Path("site.toml").write_text(f"[container]\nflags = {flags}\n")
    user = ["setpriv", "--reuid=trainee", "--regid=trainee", "--init-groups", "--reset-env"]
    env = [
        "env",
        f"SLURM_CONF=/var/tmp/{CLUSTER}/slurm.conf",
        f"EZPZ_HOME={Path.cwd()}/store",
        f"EZPZ_SHARED_HOMES={os.environ['EZPZ_HOME']}",
    ]
    before = [
        *on_node("n1"),
        *user,
        *env,
        "UCX_TLS=tcp,self",
        "salloc",
        "--quiet",
        "-N2",
        "-c2",
        EZPZ,
    ]
    chosen = ["--site", "site.toml", "--image", "ezpz:cpu", "-ppn", 2]
    script = "[ -w $HOME ] && echo $(hostname) $(readlink /proc/self/ns/user) >made$RANK"
    result = run(*before, "launch", *chosen, "sh", "-c", script)
    assert "[W]" not in result.stderr and len(set(written(*Path().glob("made*")))) == 2
    if trains:
        assert "same weights on all ranks (4)" in run(*before, "test", *chosen).stdout
    assert {file.stat().st_uid for file in Path().rglob("*") if file.name != "site.toml"} == {
        TRAINEE
    }


def test_an_apptainer_that_bundles_its_file_server_is_shielded_too(image, tmp_path):
    need(os.getuid() == 0, "root, to mount")
    engine = find_engine("apptainer")
    libexec = re.search(r"LIBEXECDIR=(.*)", run(engine.program, "buildcfg").stdout)[1]
    shutil.copytree(f"{libexec}/apptainer/bin", "bundle", symlinks=True)
    if not Path("bundle/squashfuse_ll").exists():
        Path("bundle/squashfuse_ll").symlink_to(engine.require_squashfs_tool("squashfuse_ll"))
    script = f'mount --bind bundle {libexec}/apptainer/bin && exec "$@"'
    rank = "echo $$ >up; until [ -e sent ]; do sleep 0.1; done; python3 -c 'import numpy'"
    line = [EZPZ, "launch", "--image", "ezpz:cpu", "sh", "-c", rank]
    with started("unshare", "--mount", "sh", "-c", script, "sh", *line) as job:
        written("up")
        pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
        processes = (pid for pid in pids if descends_from(pid, job.pid))
        (server,) = (
            p for p in processes if f"{libexec}/apptainer/bin/squashfuse_ll" in command_line(p)
        )
        for number in (signal.SIGTERM, signal.SIGUSR1):
            os.kill(server, number)
        Path("sent").touch()
        assert job.wait(60) == 0


def test_the_sites_module_brings_the_engine(small_image, tmp_path):
    need(Path("/usr/share/lmod/lmod").exists(), "Lmod")
    Path("modules").mkdir()
    Path("modules/engine.lua").write_text(
        f'prepend_path("PATH", "{find_engine("apptainer").program_dir}")\n'
        'setenv("FROM_MODULE", "yes")\nsetenv("MINE", "the module\'s")'
    )
    site = f'[container]\nengine = "singularity"\nmodule_paths = ["{tmp_path}/modules"]\n'
    Path("site.toml").write_text(site + 'modules = ["engine"]')
    env = {"MODULESHOME": "/usr/share/lmod/lmod", "MINE": "mine", "EZPZ_STAGE_DIR": tmp_path}
    line = ["launch", "--site", "site.toml", "--image", f"{small_image}.sif", "sh", "-c"]
    assert ezpz(*line, "echo $FROM_MODULE $MINE", env=env).stdout == "yes mine\n"
    Path("site.toml").write_text(site + 'modules = ["retired"]')
    assert "`module load retired` failed" in ezpz(*line, ":", env=env, status=1).stderr
