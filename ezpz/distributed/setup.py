"""Starts and ends torch's process group: `setup_torch` and `cleanup`."""

import atexit
import contextlib
import functools
import importlib
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from ezpz.checkpoint_io.background import wait_for_checkpoint
from ezpz.cluster.rank_env import get_rank, rank_info_from_launcher
from ezpz.common.errors import EzpzError, is_crashing, missing_extra_error
from ezpz.common.processes import open_file_limit_needed, raise_open_file_limit
from ezpz.distributed import mpi, parallel_mesh, tcp_tree, world
from ezpz.distributed.collective_schedule import (
    close_collective_schedules,
    join_pending_collectives,
)
from ezpz.distributed.devices import (
    GPU_DEVICE_TYPES,
    get_torch_backend,
    select_device,
)
from ezpz.distributed.job_info import get_dist_info, print_dist_setup
from ezpz.distributed.process_groups import get_collective_timeout, set_collective_timeout
from ezpz.distributed.rendezvous import agree_on_master_address, free_port
from ezpz.distributed.seeds import seed_everything, seed_for_rank
from ezpz.log import get_logger

logger = get_logger(__name__)

_SETTLE_SECONDS = 0.1
_FRAMEWORKS = ("ddp", "deepspeed", "ds")
# How NCCL says that ranks share a GPU: before 2.30, and since.
_SHARED_GPU = ("duplicate gpu", "multiple ranks are using the same gpu")

_stores: list[Store] = []


def setup_torch(
    port: int | str | None = None,
    seed: int | None = None,
    timeout: float | str | timedelta | None = None,
    verbose: bool = False,
    *,
    tensor_parallel_size: int = 1,
    pipeline_parallel_size: int = 1,
    context_parallel_size: int = 1,
    tensor_parallel_backend: str | None = None,
    pipeline_parallel_backend: str | None = None,
    context_parallel_backend: str | None = None,
    data_parallel_backend: str | None = None,
    device_id: int | torch.device | None = None,
    backend: str | None = None,
) -> int:
    """Select this rank's device, join the other ranks, and return this rank's number.

    `backend` is "DDP", or "deepspeed" to initialise DeepSpeed's distributed state too.
    """
    framework = (backend or "ddp").lower()
    if framework not in _FRAMEWORKS:
        raise EzpzError(
            f"setup_torch has no backend {backend!r}; use 'DDP' or 'deepspeed', "
            "and choose nccl, xccl or gloo with TORCH_BACKEND"
        )
    rank, size = get_rank(), world.get_world_size()
    local_rank, local_size = world.get_local_rank(), world.ranks_per_node()
    # On XPU, FSDP2 deadlocks unless the device is selected before the group is made.
    device = select_device(device_id)
    _make_workers_ignore_sigusr1()
    if timeout or not dist.is_initialized():
        set_collective_timeout(timeout)
    if not dist.is_initialized():
        _check_one_world(rank, size)
        _start_group(rank, size, local_size, device, port, get_collective_timeout())
    place = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ["LOCAL_WORLD_SIZE"] = str(local_size)
    if framework != "ddp":
        _start_deepspeed()

    sizes = (tensor_parallel_size, pipeline_parallel_size, context_parallel_size)
    if sizes != (1, 1, 1):
        parallel_mesh.initialize_tensor_parallel(
            *sizes,
            tensor_parallel_backend=tensor_parallel_backend,
            pipeline_parallel_backend=pipeline_parallel_backend,
            context_parallel_backend=context_parallel_backend,
            data_parallel_backend=data_parallel_backend,
        )
    if seed is not None:
        seed_everything(seed_for_rank(seed, rank))
    available = max(size, world.get_world_size_total())
    logger.info('Using [%d / %d] available "%s" devices !!', size, available, device.type)
    if device.type == "cpu" and torch.mps.is_available() and not os.environ.get("TORCH_DEVICE"):
        logger.warning("Several ranks cannot share a Mac's GPU, so they use the CPU.")
    if verbose:
        get_dist_info(verbose=True)
        print_dist_setup()
    return rank


@functools.cache
def _make_workers_ignore_sigusr1() -> None:
    """Let processes that are forked from now on outlive the scheduler's warning to the whole job.

    A DataLoader whose worker died has no further batch, and may hang on a lock that it held.
    SIGTERM cannot be treated alike, since that is how Python ends its workers.
    """

    def ignore_warning() -> None:
        if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    os.register_at_fork(after_in_child=ignore_warning)


def _start_deepspeed() -> None:
    try:
        import deepspeed
    except ImportError as error:
        raise missing_extra_error(error, "deepspeed") from None
    deepspeed.init_distributed(dist_backend=get_torch_backend(), auto_mpi_discovery=False)


def _check_one_world(rank: int, size: int) -> None:
    """Refuse an environment in which the ranks would train apart, or wait for ever."""
    launched = rank_info_from_launcher(os.environ)
    has_other_ranks = max(launched.size or 1, launched.local_size or 1) > 1 or launched.rank
    # `srun torchrun` starts a world of torchrun's own in each task.
    is_torchruns = "TORCHELASTIC_RUN_ID" in os.environ
    if size == 1 and has_other_ranks and not is_torchruns:
        cause, remedy = (
            ("WORLD_SIZE=1 is set", "unset WORLD_SIZE and RANK")
            if os.environ.get("WORLD_SIZE")
            else ("it exports no world size and mpi4py cannot tell", "use `ezpz launch`")
        )
        raise EzpzError(
            f"the launcher started several ranks, but {cause}, so each would train alone; "
            f"{remedy}, or set EZPZ_INDEPENDENT_RANKS=1 if that is what you want"
        )
    if rank >= size:
        raise EzpzError(f"this is rank {rank} in a world of {size}; unset RANK and WORLD_SIZE")
    if size > 1 and "RANK" not in os.environ and launched.rank is None:
        raise EzpzError(
            f"the environment names a world of {size}, but no launcher gave this process a rank; "
            "start it with `ezpz launch`, or unset WORLD_SIZE"
        )
    if rank == 0 and launched.rank and size == launched.size and not is_torchruns:
        raise EzpzError(f"RANK=0 is set on the launcher's rank {launched.rank}; unset RANK")


def _start_group(
    rank: int,
    size: int,
    local_size: int,
    device: torch.device,
    port: int | str | None,
    timeout: timedelta,
) -> None:
    backend = get_torch_backend()
    if backend == "ccl":
        importlib.import_module("oneccl_bindings_for_pytorch")
    if ":" not in backend and not dist.is_backend_available(backend):
        raise EzpzError(
            f"torch {torch.__version__} has no {backend!r} backend; "
            "unset TORCH_BACKEND, or use an image built for this GPU"
        )
    bound = device if device.type in GPU_DEVICE_TYPES and backend in ("nccl", "xccl") else None
    if size == 1:
        # No socket, so that any number of single runs share a machine.
        dist.init_process_group(
            backend, store=HashStore(), rank=0, world_size=1, timeout=timeout, device_id=bound
        )
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(port or free_port()))
        return
    # Rank 0's store has a connection to every rank, and gloo one to every peer.
    raise_open_file_limit(open_file_limit_needed(2 * size))
    # One store for the life of the process: a second on the same port could race with the first.
    if not _stores:
        with agree_on_master_address(rank, size, local_size, port, timeout.total_seconds()) as (
            host,
            agreed,
        ):
            os.environ.update(MASTER_ADDR=host, MASTER_PORT=agreed)
            _stores.append(next(rendezvous("env://", rank, size, timeout=timeout))[0])
        _stores[0].set_timeout(timeout)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    _stores.append(PrefixStore(f"ezpz/{attempt}/{len(_stores)}", _stores[0]))
    try:
        dist.init_process_group(
            backend, store=_stores[-1], rank=rank, world_size=size, timeout=timeout, device_id=bound
        )
    except dist.DistBackendError as error:
        # A rank that sees one GPU cannot tell whether the others see the same one. NCCL can.
        if not any(words in str(error).lower() for words in _SHARED_GPU):
            raise
        raise EzpzError(
            f"rank {rank} has no GPU of its own, and NCCL cannot share one; launch one rank per "
            "GPU, or use the CPU with --gpu none"
        ) from None
    atexit.register(_at_exit)


class TrainingStopped(SystemExit):
    """Ends the program with status 0 on all ranks at once, after they have saved on a signal."""

    has_been_raised = False

    def __init__(self) -> None:
        super().__init__(0)
        TrainingStopped.has_been_raised = True


def _at_exit() -> None:
    mpi.abort_mpi_if_crashed()
    # A gloo thread that lets go of its last tensor while Python shuts down aborts the process.
    time.sleep(_SETTLE_SECONDS)
    is_in_step = TrainingStopped.has_been_raised  # The program's own `cleanup` was skipped.
    if dist.is_initialized() and (is_in_step or dist.get_backend() == "gloo"):
        cleanup()


def cleanup() -> None:
    """Destroy the process group, if there is one, once any background checkpoint is saved."""
    has_failed = not isinstance(sys.exception(), TrainingStopped | None)
    if not has_failed:
        wait_for_checkpoint()
    # After a crash, the ranks' disagreement would hide the program's own error.
    if not (has_failed or is_crashing()):
        with contextlib.suppress(tcp_tree.RankSkippedCall):  # A rank that has ended needs no help.
            join_pending_collectives("ezpz.cleanup()")
    # A GPU backend would first wait for collectives that the other ranks may never finish.
    if not dist.is_initialized() or (has_failed and dist.get_backend() != "gloo"):
        return
    parallel_mesh.destroy_tensor_parallel()
    close_collective_schedules()
    if not has_failed:  # A background save may yet need them.
        tcp_tree.close_tcp_trees()
    dist.destroy_process_group()
