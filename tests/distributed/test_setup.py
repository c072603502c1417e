import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from shared_launch import SharedLaunch
from support import BIN, EZPZ, is_running, need, run, wait_for

import ezpz
from ezpz.common.commands import find_program
from ezpz.distributed.devices import choose_device_index
from ezpz.distributed.process_groups import unbind_default_group_device
from ezpz.distributed.seeds import seed_for_rank

HELLO = """
import sys
if "--without-mpi4py" in sys.argv:
    sys.modules["mpi4py"] = None
import ezpz
rank = ezpz.setup_torch()
total = ezpz.all_reduce(rank + 1, implementation="mpi")
used_mpi = "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_initialized()
sys.stdout.write(f"hello {rank} {ezpz.get_local_rank()} {total} {used_mpi}\\n")
if "--crash" in sys.argv and rank == 1:
    raise ValueError("on purpose")
if "--exit" in sys.argv and rank == 1:
    sys.exit(3)
ezpz.barrier()
ezpz.cleanup()
"""
HYDRA = [BIN / "mpiexec", "-n", 2, sys.executable]
OPEN_MPI = ["mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable]

TWO_RANKS = SharedLaunch(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "flags", "uses_mpi"),
    [
        ([BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"], [], 0),
        ([EZPZ, "launch", "--launcher", "local", "-np", 2, sys.executable], [], False),
        (HYDRA, [], True),
        (HYDRA, ["--without-mpi4py"], False),
        (OPEN_MPI, [], False),  # The venv's MPICH would abort under it.
    ],
)
def test_the_same_program_under_every_launcher(launcher, flags, uses_mpi):
    need(find_program(str(launcher[0])), launcher[0])
    Path("hello.py").write_text(HELLO)
    output = run(*launcher, "hello.py", *flags).stdout
    lines = sorted(line for line in output.splitlines() if line.startswith("hello"))
    assert lines == [f"hello {rank} {rank} 3 {bool(uses_mpi)}" for rank in (0, 1)]
    assert output.count('Using [2 / 2] available "cpu" devices !!') == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", ["--crash", "--exit"])
def test_nothing_waits_for_a_rank_that_failed(how):
    Path("hello.py").write_text(HELLO)
    assert run(*HYDRA, "hello.py", how, status=None, timeout=90).returncode != 0


@pytest.fixture
def alone():
    yield
    ezpz.cleanup()


def test_one_process_gets_a_group_and_its_seed(alone):
    os.environ.update(SLURM_JOB_ID="1", SLURM_NTASKS="8", SLURM_PROCID="0", SLURM_NODELIST="a")
    assert ezpz.setup_torch(seed=3, port=23456) == 0
    assert (os.environ["WORLD_SIZE"], os.environ["MASTER_PORT"]) == ("1", "23456")
    assert torch.initial_seed() == 3
    dist.barrier()
    assert (ezpz.all_reduce(2), ezpz.broadcast("a"), ezpz.setup_torch()) == (2, "a", 0)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("WORLD_SIZE=1 PMI_RANK=0 PMI_SIZE=2", "each would train alone; unset WORLD_SIZE"),
        ("WORLD_SIZE=1 RANK=0 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", "train alone"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=4", "exports no world size"),
        ("WORLD_SIZE=4", "no launcher gave this process a rank"),
        ("RANK=0 PMI_RANK=1 PMI_SIZE=2", "unset RANK"),
        ("RANK=2 WORLD_SIZE=2", "rank 2 in a world of 2"),
        ("RANK=1 WORLD_SIZE=2", "no way to find each other"),
        ("TORCH_DEVICE=cuda", "finds no such device"),
        ("TORCH_BACKEND=carrier-pigeon", "no 'carrier-pigeon' backend"),
    ],
)
def test_a_confused_environment_is_an_error_not_a_hang(variables, message, monkeypatch):
    monkeypatch.setattr("ezpz.distributed.mpi.mpi_world_communicator", lambda: None)
    os.environ.update(word.split("=") for word in variables.split())
    with pytest.raises(ezpz.EzpzError, match=message):
        ezpz.setup_torch()


def test_ranks_can_be_independent_on_purpose(alone):
    os.environ.update(PMI_RANK="3", PMI_SIZE="4", MPI_LOCALRANKID="3", EZPZ_INDEPENDENT_RANKS="1")
    assert (ezpz.setup_torch(), ezpz.get_world_size(), ezpz.get_local_rank()) == (0, 1, 3)


def test_devices_and_backends():
    assert (ezpz.get_torch_device(), ezpz.get_torch_backend()) == ("cpu", "gloo")
    os.environ["TORCH_DEVICE"] = "cuda:1"
    assert (ezpz.get_torch_device(), ezpz.get_torch_device_type()) == ("cuda:1", "cuda")
    assert ezpz.get_torch_device(as_torch_device=True) == torch.device("cuda", 1)
    assert ezpz.get_torch_backend() == "nccl"
    os.environ["TORCH_DEVICE"] = "rocm"
    with pytest.raises(ValueError, match="for AMD too"):
        ezpz.get_torch_device()


def test_which_gpu_a_rank_takes():
    assert choose_device_index(None, local_rank=3, visible=4, backend="nccl") == 3
    assert choose_device_index(None, local_rank=3, visible=1, backend="nccl") == 0
    assert choose_device_index(1, local_rank=3, visible=4, backend="nccl") == 1
    with pytest.raises(ezpz.EzpzError, match="-ppn 2"):
        choose_device_index(None, local_rank=3, visible=2, backend="nccl")


def set_up_with_a_stand_in_for_nccl(complaint):
    def refuse(*_, **__):
        raise dist.DistBackendError(f"NCCL error, invalid usage\nLast error:\n{complaint}")

    dist.init_process_group = refuse
    with pytest.raises(RuntimeError) as raised:
        ezpz.setup_torch()
    return str(raised.value)


@pytest.mark.slow
def test_ranks_on_one_gpu_get_a_remedy_and_other_errors_stay_as_they_are():
    shared = "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 10"
    errors = on_ranks(2, set_up_with_a_stand_in_for_nccl, shared)
    assert errors[1].startswith("rank 1 has no GPU of its own") and "--gpu none" in errors[1]
    newer = "Multiple Ranks are using the same GPU/Partition"
    assert "no GPU of its own" in on_ranks(2, set_up_with_a_stand_in_for_nccl, newer)[0]
    assert on_ranks(2, set_up_with_a_stand_in_for_nccl, "no route")[0].endswith("no route")


def test_the_default_group_is_unbound_only_while_an_xpu_mesh_is_made(alone):
    ezpz.setup_torch()
    dist.group.WORLD.bound_device_id = torch.device("xpu", 2)
    with unbind_default_group_device("xpu"):
        assert dist.group.WORLD.bound_device_id is None
    assert dist.group.WORLD.bound_device_id == torch.device("xpu", 2)


def test_getters_work_before_setup(tmp_path):
    (tmp_path / "nodes").write_text("a\na\nb\n")
    os.environ.update(PBS_JOBID="12.aurora-pbs", PBS_NODEFILE="nodes", NGPU_PER_HOST="4")
    os.environ.update(PMI_RANK="6", PMI_SIZE="8")
    assert ezpz.query_environment() == {"world_size": 8, "rank": 6, "local_rank": 2}
    info = ezpz.get_dist_info()
    assert [info[key] for key in ("NUM_NODES", "NODE_ID", "WORLD_SIZE_TOTAL")] == [2, 1, 8]
    assert (info["SCHEDULER"], info["MACHINE"], ezpz.get_active_jobid()) == ("PBS", "Aurora", "12")
    assert "[rank=6/7]" in ezpz.print_dist_setup()
    names = [ezpz.get_machine(host) for host in ("x1921c0s0b0n0", "x3005", "nid01", "login04")]
    assert names == ["SunSpot", "Polaris", "Perlmutter", "login04"]


def collectives():
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    rank = ezpz.setup_torch(seed=5)
    with pytest.raises(ValueError, match="unknown implementation"):
        ezpz.barrier(implementation="smoke")
    first_two = dist.new_group([0, 1])
    if rank < 2:
        ezpz.barrier(first_two)
    own = torch.tensor([rank, -rank])
    return [
        ezpz.all_reduce([rank]),
        ezpz.all_reduce(rank + 0.5, MPI.MAX),
        ezpz.all_reduce(rank, "mean"),
        ezpz.all_reduce(own, dist.ReduceOp.MIN, "torch").tolist(),
        ezpz.all_reduce(np.array([rank, -rank]), "max").tolist(),
        ezpz.broadcast({"from": rank}, root=2),
    ], (own.tolist(), torch.initial_seed())


@pytest.mark.slow
def test_collectives_on_objects():
    for rank, (shared, own) in enumerate(on_ranks(3, collectives)):
        assert shared == [[0, 1, 2], 2.5, 1.0, [0, -2], [2, 0], {"from": 2}]
        assert own == ([rank, -rank], seed_for_rank(5, rank))


@pytest.mark.parametrize("seed", [0, 1, 42, 2**40])
def test_every_rank_has_its_own_seed(seed):
    seeds = [seed_for_rank(seed, rank) for rank in range(100_000)]
    assert seeds[0] == seed and len({each % 2**32 for each in seeds}) == len(seeds)
    assert seed_for_rank(seed, 8) != seed_for_rank(seed + 1, 7)


@TWO_RANKS.case()
def reduces_numbers():
    rank = ezpz.setup_torch()
    with torch.profiler.profile() as profile:
        found = [
            ezpz.all_reduce(rank + 1),
            ezpz.all_reduce([1, 0.5][rank]),
            ezpz.all_reduce(rank - 3, "min"),
            ezpz.all_reduce(bool(rank), "max"),
            ezpz.all_reduce(bool(rank), "land"),
            ezpz.all_reduce(True),
            ezpz.all_reduce([1.0, float("nan")][rank], "max"),
            ezpz.all_reduce(np.float32(rank), "mean"),
        ]
    collectives = [event.name for event in profile.events() if event.name.startswith("gloo:")]
    assert collectives == ["gloo:all_reduce"] * len(found)
    found += [ezpz.all_reduce([1, 2**60][rank]), ezpz.all_reduce([0, np.ones(2)][rank]).tolist()]
    flags = torch.tensor([[-1, -1], [0, 2]][rank])
    found += [ezpz.all_reduce(flags, name).tolist() for name in ("land", "lor")]
    return repr(found)


@pytest.mark.slow
def test_a_number_is_reduced_as_one_tensor_and_keeps_its_type():
    expected = [3, 1.5, -3, True, False, 2, float("nan"), np.float32(0.5), 2**60 + 1, [1.0, 1.0]]
    expected += [[0, 1], [1, 1]]
    assert TWO_RANKS.run(reduces_numbers) == [repr(expected)] * 2


def subgroup_timeouts():
    ezpz.setup_torch()
    mesh = ezpz.init_device_mesh_safe("cpu", (2, 2), mesh_dim_names=("a", "b"))
    ezpz.wrap_model(torch.nn.Linear(4, 4), reshard_after_forward=2)
    groups = list(dist.distributed_c10d._world.pg_map)
    assert mesh.get_group("b") in groups
    return {g._get_backend(torch.device("cpu")).options._timeout.total_seconds() for g in groups}


@pytest.mark.slow
def test_every_group_gets_the_timeout():
    assert on_ranks(4, subgroup_timeouts, env={"TORCH_DDP_TIMEOUT": "4321"}) == [{4321}] * 4


def groups():
    with pytest.raises(ezpz.EzpzError, match="does not divide the world of 8"):
        ezpz.setup_torch(tensor_parallel_size=3)
    sizes = {f"{kind}_parallel_size": 2 for kind in ("tensor", "pipeline", "context")}
    ezpz.setup_torch(**sizes, tensor_parallel_backend="gloo")
    found = {
        kind: [getattr(ezpz, f"get_{kind}_parallel_{what}")() for what in ("ranks", "rank")]
        for kind in ("tensor", "context", "pipeline", "data")
    }
    ezpz.cleanup()
    return found, ezpz.tensor_parallel_is_initialized()


@pytest.mark.slow
def test_parallel_groups():
    expected = {"tensor": [[4, 5], 1], "context": [[5, 7], 0], "pipeline": [[1, 5], 1]}
    assert on_ranks(8, groups)[5] == ({**expected, "data": [[5], 0]}, False)


def stops(number):
    rank = ezpz.setup_torch()
    for step in range(100):
        if (rank, step) == (1, 7):
            os.kill(os.getpid(), number)
        if ezpz.should_stop():
            return step, ezpz.should_stop()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.slow
def test_one_ranks_signal_stops_all_at_the_same_step(name):
    assert on_ranks(3, stops, signal.Signals[name]) == [(7, True)] * 3


@TWO_RANKS.case()
def sets_up_twice():
    totals = []
    for _ in range(2):
        rank = ezpz.setup_torch(timeout=20)
        totals.append(ezpz.all_reduce(1))
        time.sleep(0.3 * (rank == 0))
        ezpz.cleanup()
    return totals


@pytest.mark.slow
def test_setup_works_again_after_cleanup():
    assert TWO_RANKS.run(sets_up_twice) == [[2, 2]] * 2


def loader(length):
    return torch.utils.data.DataLoader(range(length), num_workers=1, multiprocessing_context="fork")


def signal_the_whole_group(name):
    # From another process, as a scheduler does: a worker takes its parent's SIGTERM as no failure.
    subprocess.run(["sh", "-c", f"kill -{name} -{os.getpid()}"], start_new_session=True, check=True)


def stops_after_the_worker_died():
    os.setpgid(0, 0)
    # At the last batch the worker is idle, so it dies holding no lock that the loader needs.
    for step, _ in enumerate(loader(4)):
        if step == 3:
            (worker,) = multiprocessing.active_children()
            signal_the_whole_group("TERM")
            wait_for(lambda pid=worker.pid: not is_running(pid))
            time.sleep(0.3)  # For SIGCHLD to arrive.
        if ezpz.should_stop():
            return step


@pytest.mark.slow
def test_sigterm_to_the_whole_group_still_reaches_the_checkpoint():
    assert on_ranks(1, stops_after_the_worker_died) == [3]


def loads_on_after_a_warning():
    os.setpgid(0, 0)
    ezpz.setup_torch()
    for step, _ in enumerate(loader(100)):
        if step == 3:
            signal_the_whole_group("USR1")
        if step % 50 == 0 and ezpz.should_stop():
            return step


@pytest.mark.slow
def test_a_warning_to_the_whole_group_leaves_the_loader_working():
    assert on_ranks(1, loads_on_after_a_warning) == [50]
