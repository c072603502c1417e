"""Each rank's random numbers."""

import contextlib
import os
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ezpz.distributed.devices import GPU_DEVICE_TYPES, get_torch_device_type

# Odd, so that no two ranks agree in the low 32 bits, which are all that some generators use.
# Large, so that runs with neighbouring seeds share no stream.
_STRIDE = 0x9E3779B1


def seed_for_rank(seed: int, rank: int, local_rank: int) -> int:
    if os.environ.get("EZPZ_LEGACY_SEEDS") == "1":
        return seed * (rank + 1) * (local_rank + 1)
    return (seed + rank * _STRIDE) % 2**32 if rank else seed


def seed_this_device(seed: int) -> None:
    """Unlike `seed_everything`, this changes only what `get_random_state` holds."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for kind, module in _generators().items():
        (torch.default_generator if kind == "cpu" else module).manual_seed(seed)


def _generators() -> dict[str, Any]:
    kind = get_torch_device_type()
    return {"cpu": torch} | (
        {kind: getattr(torch, kind)} if kind in (*GPU_DEVICE_TYPES, "mps") else {}
    )


def get_random_state() -> dict[str, Any]:
    devices = {kind: module.get_rng_state() for kind, module in _generators().items()}
    # As plain values, which any later NumPy can read.
    algorithm, keys, *rest = np.random.get_state()
    numpy_state = (algorithm, np.asarray(keys).tolist(), *rest)
    return {"python": random.getstate(), "numpy": numpy_state, **devices}


def restore_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    for kind, module in _generators().items():
        if kind in state:
            module.set_rng_state(state[kind])


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    state = get_random_state()
    try:
        yield
    finally:
        restore_random_state(state)
