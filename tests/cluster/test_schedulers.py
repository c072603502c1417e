"""The schedulers' logic: the size of a step, a job's header, and what their answers mean."""

import os
import shlex

import pytest
from support import write_program

from ezpz.cluster.schedulers import PBS, SLURM, short_job_id
from ezpz.cluster.schedulers.base import GrantedResources, SchedulerUnavailable, drop_job_variables
from ezpz.cluster.schedulers.request import JobRequest
from ezpz.cluster.schedulers.slurm import SlurmScheduler, parse_slurm_time, srun_resource_options
from ezpz.cluster.sites import choose_site
from ezpz.common.errors import EzpzError
from ezpz.submit import script

WHOLE = GrantedResources({"a": 32, "b": 32}, {"a": 4, "b": 4})


@pytest.mark.parametrize(
    ("job", "hosts", "tasks", "flags", "options", "share"),
    [
        (WHOLE, "ab", 4, "", "--cpus-per-task=8 --gpus-per-node=4", "8"),
        (WHOLE, "b", 1, "", "--cpus-per-task=32 --gpus-per-node=4", "32"),
        (WHOLE, "ab", 3, "", "--gpus-per-node=4", "10"),
        (WHOLE, "ab", 4, "-c2", "--gpus-per-node=4", None),
        (WHOLE, "ab", 4, "--gpus-per-task=1", "--cpus-per-task=8", "8"),
        (WHOLE, "ab", 4, "--gpu-bind=closest", "--cpus-per-task=8 --gpus-per-node=4", "8"),
        (GrantedResources({"a": 1}), "a", 4, "", "--overcommit", "1"),
        (
            GrantedResources({"a": 6, "b": 2}, {"a": 3, "b": 1}),
            "ab",
            1,
            "",
            "--gpus-per-node=1",
            "2",
        ),
        (GrantedResources({}, {"a": 2, "b": 0}), "ab", 1, "", "--gres=none", None),
        (
            GrantedResources({}, {"a": 2}, ["nic:1"]),
            "a",
            2,
            "",
            "--gpus-per-node=2 --gres=nic:1",
            None,
        ),
    ],
)
def test_a_step_takes_what_the_job_owns(job, hosts, tasks, flags, options, share):
    size = srun_resource_options(job, {}, hosts, tasks, flags.split())
    assert (size.options, size.variables.get("SLURM_CPUS_PER_TASK")) == (options.split(), share)


def test_a_step_inherits_only_what_the_user_chose():
    per_task = {"SLURM_TRES_PER_TASK": "cpu=2,gres/gpu=1", "SLURM_MEM_PER_NODE": "4096"}
    chosen = {
        "SLURM_TRES_BIND": "gres/gpu:closest",
        "SLURM_CPU_BIND": "cores",
        "SLURM_NETWORK": "x",
    }
    size = srun_resource_options(WHOLE, per_task | chosen, "a", 4)
    assert size.unset == sorted(per_task) and size.variables["SLURM_MEM_PER_NODE"] == "4096"
    implied = {"SLURM_TRES_BIND": "gres/gpu:per_task:1"}
    of_a_step = {"SLURM_CPU_BIND": "quiet,mask_cpu:0x1", "SLURM_CPU_BIND_TYPE": "mask_cpu:"}
    env = per_task | implied | of_a_step
    assert srun_resource_options(WHOLE, env, "a", 4).unset == sorted(env)


@pytest.fixture
def answering(tmp_path):
    """Return the variables under which a scheduler's command is a script with this body."""

    def answering(name, body):
        write_program(tmp_path / "bin" / name, body)
        return {"PATH": f"{tmp_path}/bin:/bin"}

    return answering


def test_typed_gpus_and_other_gres_are_read_from_the_jobs_description(answering):
    text = """JobId=8 ArrayJobId=7
     Nodes=n9 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)

JobId=7 ArrayJobId=7
     Nodes=n[1-2] CPU_IDs=0-3 Mem=4000 GRES=gpu:a100:2(IDX:0,2),gpu:v100:1(IDX:3),nic(CNT:1)
     Nodes=n3 CPU_IDs=0 Mem=1000 GRES=
   TresPerNode=gres/gpu:1,gres/nic:1"""
    env = answering("scontrol", f"echo {shlex.quote(text)}")
    env |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]"}
    job = SlurmScheduler().job_resources(env | {"SLURM_JOB_CPUS_PER_NODE": "4(x2),1"})
    assert job == GrantedResources(
        {"n1": 4, "n2": 4, "n3": 1}, {"n1": 3, "n2": 3, "n3": 0}, ["nic:1"]
    )


@pytest.mark.parametrize(
    ("scheduler", "command", "body", "is_transient"),
    [
        (
            SLURM,
            "squeue",
            "echo 'error: Socket timed out on send/recv operation' >&2; exit 1",
            True,
        ),
        (SLURM, "squeue", "echo '1 1 RUNNING'; echo 'something new' >&2; exit 1", False),
        (PBS, "qstat", "echo 'qstat: Premature end of message' >&2; exit 141", True),
        (PBS, "qstat", "kill -SEGV $$", True),
    ],
)
def test_half_an_answer_is_none(answering, scheduler, command, body, is_transient):
    with pytest.raises(SchedulerUnavailable) as caught:
        scheduler.active_job_states(answering(command, body), ["1", "2"])
    assert caught.value.is_transient == is_transient


def test_another_clusters_jobs_are_asked_for_there(answering):
    answering("scontrol", "echo 'ClusterName = here'")
    env = answering("squeue", 'case "$*" in *--clusters=there*) echo "5 5 PENDING" ;; esac')
    assert SLURM.active_job_states(env, ["5"], "there") == {"5": "queued"}
    assert SLURM.active_job_states(env, ["5"], "here") == {}


def test_a_mask_is_the_users_if_it_is_not_all_of_the_nodes_gpus():
    masks = {"CUDA_VISIBLE_DEVICES": "2,3", "ROCR_VISIBLE_DEVICES": "0,1,2,3"}
    assert SLURM.user_gpu_masks(masks | {"SLURM_GPUS_ON_NODE": "4"}) == {
        "CUDA_VISIBLE_DEVICES": "2,3"
    }
    assert SLURM.user_gpu_masks(masks) == {}


def test_slurms_times():
    texts = ["30", "30:10", "1:00:00", "2-0", "2-1:30", "1-00:00:05", "UNLIMITED"]
    assert list(map(parse_slurm_time, texts)) == [1800, 1810, 3600, 172800, 178200, 86405, None]


def header(scheduler, typed="", site=None, env=None, **fields):
    request = JobRequest(directives=[typed] if typed else [], **fields)
    found = choose_site(site or "none", "", {})
    options = script.make_job_header(scheduler, found, request, ["train.py"], env or {})
    return [option.text for option in options.values() if option.text]


@pytest.mark.parametrize(
    ("typed", "fields", "has", "lacks"),
    [
        ("--gres=gpu:4", {"cpus_per_task": 8}, "--ntasks-per-node=4", None),
        ("--gpus=8", {"nodes": 2}, "--ntasks-per-node=4", None),
        ("--gpus=a100:4", {"nodes": 2}, "--gpus-per-node=a100:2", None),
        ("--ntasks=4", {"nodes": 2}, "--ntasks-per-node=2", None),
        ("", {}, "--open-mode=append", None),
        ("-G 8", {"cpus_per_task": 8}, "--ntasks-per-gpu=1", "--nodes=1"),
        ("--ntasks-per-node=1 --gres=gpu:4", {}, "--ntasks-per-node=1", "--ntasks-per-node=4"),
        ("", {"ranks_per_node": 3}, "--ntasks-per-node=3", None),
        ("-pgpu -t 30 -J 'a b'", {}, "-J 'a b'", "--partition=debug"),
        ("--part gpu", {}, "--part gpu", "--partition=debug"),
        ("--gres=gpu:1", {"site": "perlmutter"}, "-C gpu", "--gpus-per-node=4"),
        ("-C hbm80g", {"site": "perlmutter"}, "--constraint=gpu&hbm80g", "-C gpu"),
        ("", {"env": {"SBATCH_TIMELIMIT": "90"}}, "--time=01:30:00", "--time=01:00:00"),
        ("", {"env": {"SBATCH_PARTITION": "a"}, "queue": "b"}, "--partition=b", "--partition=a"),
    ],
)
def test_slurms_header(typed, fields, has, lacks):
    lines = header(SLURM, typed, **fields)
    assert has in lines and lacks not in lines


def test_what_is_typed_replaces_a_default_of_pbs_and_of_the_site():
    typed = "-l select=2:ncpus=2:mpiprocs=2,walltime=00:00:40 -lplace=pack -l filesystems=grand"
    lines = [line for line in header(PBS, typed, nodes=2, site="polaris") if line[:2] == "-l"]
    assert lines == [
        *("-l select=2:ncpus=2:mpiprocs=2", "-l walltime=00:00:40", "-l filesystems=grand"),
        *("-l place=pack", "-l singularity_fakeroot=true"),
    ]
    assert "-l place=scatter" in header(PBS, "-l select=1+1")
    assert not any("select" in line for line in header(PBS, "-l nodes=2:ppn=2"))
    assert "-W tolerate_node_failures=all" in header(PBS, survives_lost_nodes=True)
    with pytest.raises(EzpzError, match="disagrees"):
        header(PBS, "-l select=4", nodes=2)


def test_a_job_gets_the_submitters_umask():
    before = os.umask(0o027)
    try:
        assert "-W umask=0027" in header(PBS)
    finally:
        os.umask(before)


@pytest.mark.parametrize(
    ("site", "fields", "queue"),
    [
        ("polaris", {"nodes": 2}, "-q debug"),
        ("polaris", {"nodes": 3}, "-q debug-scaling"),
        ("polaris", {"nodes": 10, "time": "03:00:00"}, "-q prod"),
        ("aurora", {"nodes": 2, "is_chain": True}, "-q capacity"),
        ("polaris", {"nodes": 600, "queue": "R1234"}, "-q R1234"),
        ("aurora", {"nodes": 512}, "-q prod"),
        ("sunspot", {"nodes": 512}, "-q workq"),
        ("frontier", {}, "--qos=debug"),
        ("frontier", {"is_chain": True}, "--qos=normal"),
        ("perlmutter", {}, "--time=00:30:00"),
        ("perlmutter", {"time": "02:00:00"}, "--qos=regular"),
    ],
)
def test_a_site_knows_its_queues(site, fields, queue):
    assert queue in header(PBS if queue[1] == "q" else SLURM, site=site, **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"nodes": 3, "queue": "debug"}, "takes at most 2 nodes; use -q debug-scaling or"),
        ({"queue": "prod"}, "takes at least 10 nodes"),
        ({"nodes": 8, "time": "12:00:00"}, "usual queues takes this job; use -q preemptable"),
    ],
)
def test_a_job_that_its_queue_does_not_take(fields, message):
    with pytest.raises(EzpzError, match=message):
        header(PBS, site="polaris", **fields)


def test_the_job_that_builds_is_small_whatever_the_training_asks_for():
    site = choose_site("polaris", "", {})
    large = JobRequest(queue="prod", account="lab", directives=["-l select=64,walltime=06:00:00"])
    options = script.make_job_header(PBS, site, PBS.single_node_request(large, site), ["build"], {})
    small = PBS.options_to_request(options, site)
    assert (small.nodes, small.time, small.queue) == (1, "01:00:00", "debug")
    assert options["-A"].value == "lab"
    assert [script.choose_other_queue(site, name) for name in ("prod", "debug")] == [
        "debug",
        "debug-scaling",
    ]


def test_a_job_id_is_shortened_without_knowing_its_scheduler():
    ids = ["123.pbs-01.example", "45[].head", "678", "9_1"]
    assert list(map(short_job_id, ids)) == ["123", "45[]", "678", "9_1"]


def test_a_new_job_inherits_nothing_of_the_job_that_submits_it():
    users = {"SLURM_ACCOUNT": "lab", "RATE": "0.1"}
    of_job = {"SLURM_JOB_ID": "1", "SRUN_DEBUG": "3", "RANK": "2", "MASTER_ADDR": "n1"}
    assert drop_job_variables(users | of_job) == users
    assert drop_job_variables({"RANK": "2", "MASTER_ADDR": "n1"}) == {"RANK": "2"}


@pytest.mark.parametrize(
    ("scheduler", "typed", "env", "expected"),
    [
        (SLURM, "", {}, "--export=ALL,A=b"),
        (SLURM, "", {"SBATCH_EXPORT": "NONE"}, "--export=A=b"),
        (SLURM, "--export=C", {"SBATCH_EXPORT": "NONE"}, "--export=C,A=b"),
        (PBS, "-v C=d", {}, "-v C=d,A=b"),
    ],
)
def test_one_more_variable_keeps_those_that_a_job_gets(scheduler, typed, env, expected):
    (option,) = scheduler.env_var_option("A=b", scheduler.parse_options(typed), env).values()
    assert option.text == expected
