"""Checks that collectives give the right data under one fabric recipe, and times them.

Every rank of a trial runs this file's text as `python3 -c TEXT SECONDS_PER_STEP`. The image may
have no ezpz, so it imports only torch.
"""

import faulthandler
import json
import os
import sys
import time
import warnings
from typing import Any

RANK, SIZE, LOCAL_RANK = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
LOGGING = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET",
    "CCL_LOG_LEVEL": "info",
    "I_MPI_DEBUG": "2",
}
# Numbers of elements. Plugins have hung on a broadcast of 384 x 107, and an all-gather of 512 KB.
COUNTS = (1, 3, 257, 384 * 58, 384 * 107, 1 << 17, 1_000_003, 1 << 23)
HALF_COUNT = 1_000_003
ROUNDS = 3


def _report(**facts: object) -> None:
    os.write(1, f"\nezpz-trial {json.dumps(facts)}\n".encode())


def _begin(step: str, patience: float = 1) -> None:
    # This timer needs no interpreter lock, which a hung library may hold.
    faulthandler.dump_traceback_later(patience * float(sys.argv[1]), exit=True)
    if LOCAL_RANK == 0:
        _report(step=step)


class _Collectives:
    """Checks collectives on values that depend on rank and position, and are exact in `dtype`."""

    def __init__(self, torch: Any, device: Any, dtype: Any, modulus: int) -> None:
        self.torch, self.dist = torch, torch.distributed
        self.device, self.dtype, self.modulus = device, dtype, modulus

    def values(self, rank: int, count: int) -> Any:
        period = (self.torch.arange(self.modulus) * (rank + 1) + rank + count) % self.modulus
        return period.to(self.device, self.dtype).repeat(count // self.modulus + 1)[:count]

    def total(self, count: int) -> Any:
        return sum(self.values(rank, count) for rank in range(SIZE))

    def all_reduce(self, count: int) -> bool:
        data = self.values(RANK, count)
        self.dist.all_reduce(data)
        return bool(data.equal(self.total(count)))

    def all_gather(self, count: int) -> bool:
        expected = self.torch.cat([self.values(rank, count) for rank in range(SIZE)])
        data = self.torch.full_like(expected, -1)
        self.dist.all_gather_into_tensor(data, self.values(RANK, count))
        return bool(data.equal(expected))

    def reduce_scatter(self, count: int) -> bool:
        expected = self.total(count * SIZE)[RANK * count :][:count]
        data = self.torch.full_like(expected, -1)
        self.dist.reduce_scatter_tensor(data, self.values(RANK, count * SIZE))
        return bool(data.equal(expected))

    def broadcast(self, count: int) -> bool:
        root = count % SIZE
        expected = self.values(root, count)
        data = expected.clone() if root == RANK else self.torch.full_like(expected, -1)
        self.dist.broadcast(data, root)
        return bool(data.equal(expected))

    def check(self, count: int) -> None:
        piece = min(count, COUNTS[-1] // SIZE)
        for name, check, own in (
            ("an all-reduce", self.all_reduce, count),
            ("an all-gather", self.all_gather, piece),
            ("a reduce-scatter", self.reduce_scatter, piece),
            ("a broadcast", self.broadcast, count),
        ):
            step = f"{name} of {own * self.torch.finfo(self.dtype).bits // 8:,} bytes"
            _begin(step)
            if not check(own):
                _report(wrong=step)
                os._exit(1)


def _bandwidth(torch: Any, device: Any) -> float:
    """Return an all-reduce's bus bandwidth, as nccl-tests counts it, in bytes a second."""
    data, times = torch.zeros(COUNTS[-1], device=device), []
    for _ in range(ROUNDS):
        _begin("the timed all-reduce")
        started = time.perf_counter()
        torch.distributed.all_reduce(data)
        data[0].item()  # It waits for the device.
        times.append(time.perf_counter() - started)
    return 2 * (SIZE - 1) / SIZE * 4 * COUNTS[-1] / min(times)


def _choose_device(torch: Any) -> Any:
    for kind in ("xpu", "cuda"):
        module = getattr(torch, kind, None)
        if module and os.environ.get("TORCH_DEVICE") != "cpu" and module.is_available():
            device = torch.device(kind, LOCAL_RANK % module.device_count())
            module.set_device(device)
            return device
    return torch.device("cpu")


def main() -> None:
    """Test and time each torch collective at several sizes, and print each step as JSON."""
    os.environ.update(LOGGING)
    for name in ("NCCL_DEBUG_FILE", "I_MPI_DEBUG_OUTPUT"):
        os.environ.pop(name, None)
    warnings.simplefilter("ignore")  # One would pass for the cause of a crash.
    import torch

    device = _choose_device(torch)
    usual = {"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}[device.type]
    backend = os.environ.get("TORCH_BACKEND", "").strip().lower().replace("rccl", "nccl") or usual
    _report(library=backend)
    # Twice the time: other ranks may still be importing, and the first call makes the connections.
    _begin("its start", patience=2)
    torch.distributed.init_process_group(backend)
    _begin("its start", patience=2)
    first = torch.zeros(1, device=device)
    torch.distributed.all_reduce(first)
    first.item()

    for count in COUNTS:
        _Collectives(torch, device, torch.float32, modulus=251).check(count)
    if SIZE <= 128:  # A larger sum is not exact.
        _Collectives(torch, device, torch.bfloat16, modulus=3).check(HALF_COUNT)
    measured = _bandwidth(torch, device)
    _begin("its end")
    torch.distributed.all_reduce(first)
    first.item()
    torch.distributed.destroy_process_group()
    _report(bandwidth=measured, rank=RANK)


if __name__ == "__main__":
    main()
