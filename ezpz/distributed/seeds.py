"""Seeds, saves and restores this rank's random number generators: Python's, NumPy's and torch's."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ezpz.distributed.devices import get_torch_device_type

# Odd, so that no two ranks agree in the low 32 bits, which are all that some generators use.
# Large, so that runs with neighbouring seeds share no stream.
_STRIDE = 0x9E3779B1


def seed_for_rank(seed: int, rank: int) -> int:
    """Return a rank's own random seed. Rank 0 gets `seed` itself."""
    return (seed + rank * _STRIDE) % 2**32 if rank else seed


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy and torch on every device."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)


def seed_this_device(seed: int) -> None:
    """Seed Python, NumPy, and torch on the CPU and this rank's device, but on no other GPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    _seed_torch_on_this_device(seed)


def _seed_torch_on_this_device(seed: int) -> None:
    for kind, module in _generators().items():
        (torch.default_generator if kind == "cpu" else module).manual_seed(seed)


def seed_host(seed: int) -> None:
    """Seed Python, NumPy and torch on the CPU alone, as a DataLoader's worker may."""
    random.seed(seed)
    np.random.seed([seed % 2**32, seed >> 32])
    torch.default_generator.manual_seed(seed)


def fork_random_state(number: int) -> dict[str, Any]:
    """Return a new random state that follows from the present one and a number. Nothing is drawn.

    Each library's new stream follows from its own, since a program may have seeded only some.
    """
    with preserve_random_state():
        random.seed(random.getrandbits(64) + number)
        np.random.seed([np.random.randint(2**31), number])
        _seed_torch_on_this_device(
            seed_for_rank(int(torch.randint(2**32, (), device="cpu")), number)
        )
        return get_random_state()


def _generators() -> dict[str, Any]:
    kind = get_torch_device_type()
    return {"cpu": torch} if kind == "cpu" else {"cpu": torch, kind: getattr(torch, kind)}


def get_random_state() -> dict[str, Any]:
    """Return the state of this rank's random number generators, for `restore_random_state`."""
    devices = {kind: module.get_rng_state() for kind, module in _generators().items()}
    # As plain values, which any later NumPy can read.
    algorithm, keys, *rest = np.random.get_state()
    numpy_state = (algorithm, np.asarray(keys).tolist(), *rest)
    return {"python": random.getstate(), "numpy": numpy_state, **devices}


def restore_random_state(state: Mapping[str, Any]) -> None:
    """Set this rank's random number generators to a state from `get_random_state`."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    for kind, module in _generators().items():
        if kind in state:
            module.set_rng_state(state[kind])


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    """Undo, as a block ends, whatever it has drawn from this rank's random number generators."""
    state = get_random_state()
    try:
        yield
    finally:
        restore_random_state(state)
