import pytest

from ezpz.cluster.rank_env import RankInfo, read_rank_info
from ezpz.common.errors import EzpzError


def place(text):
    return read_rank_info(dict(word.split("=") for word in text.split()))


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 PMI_RANK=1 PMI_SIZE=2",
        "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4 SLURM_PROCID=1 SLURM_STEP_ID=0",
        "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 "
        "OMPI_COMM_WORLD_LOCAL_SIZE=4",
        "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 "
        "SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=4(x2)",
    ],
)
def test_every_launcher_gives_the_same_place(variables):
    assert place(variables) == RankInfo(5, 8, 1, 4)


def test_pals_leaves_the_size_open():
    assert place("PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4") == RankInfo(5, None, 1, 4)


@pytest.mark.parametrize("shell", ["SLURM_PROCID=0", "", "SLURM_PROCID=0 SLURM_STEP_ID=4294967290"])
def test_a_jobs_own_shell_is_no_rank(shell):
    assert place(f"SLURM_JOB_ID=1 SLURM_NTASKS=8 {shell}") == RankInfo()


def test_a_bad_number_is_named():
    with pytest.raises(EzpzError, match="WORLD_SIZE='two'"):
        place("WORLD_SIZE=two")
