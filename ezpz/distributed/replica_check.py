"""Notices when tensors that should be equal on all ranks are not.

A tensor is compared by a few hundred of its values, which are other ones each time. Values on a GPU
are read one comparison later, so that the host never waits for the device.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_SAMPLES = 256
_USUAL_TYPES = (torch.float32, torch.bfloat16)
_TOLERANCE = 1e-5


class Spread(NamedTuple):
    """The range of some ranks' fingerprints, with one entry for each tensor."""

    low: np.ndarray
    high: np.ndarray
    tolerance: np.ndarray


Spreads = dict[Hashable, Spread]


class Difference(NamedTuple):
    key: Hashable
    tensor: int


@dataclasses.dataclass
class _Samples:
    values: torch.Tensor
    sizes: list[int]
    explain: Callable[[int], str]
    copied: Any = None
    """The event after which `values` has arrived on the host."""


class ReplicaCheck:
    """Collects this rank's samples. A key is compared among the ranks that have noted it."""

    def __init__(self) -> None:
        self._noted: dict[Hashable, _Samples] = {}
        self._in_transit: dict[Hashable, _Samples] = {}
        self._reported: dict[Hashable, _Samples] = {}
        self._round = 0

    @torch.no_grad()
    def note(
        self,
        key: Hashable,
        tensors: Sequence[torch.Tensor],
        explain: Callable[[int], str],
        accumulate: bool = False,
    ) -> None:
        """Take the tensors' present values for `key`. `explain` words the error for one of them."""
        if not tensors or _is_capturing():
            return
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
        samples = [self._sample(tensor, device) for tensor in tensors]
        values = torch.cat(samples).float()
        earlier = self._noted.get(key) if accumulate else None
        if earlier and earlier.values.shape == values.shape:
            values = values + earlier.values.to(device)
        self._noted[key] = _Samples(values, [sample.numel() for sample in samples], explain)

    def _sample(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        is_usual = tensor.dtype in _USUAL_TYPES and not tensor.is_sparse and tensor.is_contiguous()
        if not is_usual:
            tensor = tensor.to_dense().contiguous()
        if not (size := tensor.numel()):
            return torch.zeros(1, device=device)
        stride = size // _SAMPLES | 1  # Odd, so that it does not follow one column.
        first = self._round % stride
        count = (size - first + stride - 1) // stride
        sample = tensor.as_strided((count,), (stride,), tensor.storage_offset() + first)
        if not is_usual:
            sample = sample.real + sample.imag if sample.is_complex() else sample.float()
        return sample if sample.device == device else sample.to(device)

    def next_round(self) -> None:
        """Sample other values from now on. All ranks must call this alike."""
        self._round += 1

    def report(self, waits: bool) -> Spreads:
        """Return fingerprints for `merge`: all that were noted, or those that need no wait."""
        if _is_capturing():
            return {}
        ready, self._in_transit = self._in_transit, {}
        for key, entry in self._noted.items():
            if waits or entry.values.is_cpu:
                entry.values = entry.values.cpu()
                ready[key] = entry
                continue
            entry.copied = torch.get_device_module(entry.values.device).Event()
            entry.values = entry.values.to("cpu", non_blocking=True)
            entry.copied.record()
            self._in_transit[key] = entry
        self._noted, self._reported = {}, ready
        return {key: _fingerprints(entry) for key, entry in ready.items()}

    def explain(self, difference: Difference) -> str:
        """Return the error for a difference, which is then not reported again."""
        self._noted, self._in_transit = {}, {}
        entry = self._reported.get(difference.key)
        if entry and difference.tensor < len(entry.sizes):
            return entry.explain(difference.tensor)
        return "the model differs between ranks; another rank's error names the tensor"


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _fingerprints(entry: _Samples) -> Spread:
    if entry.copied:
        entry.copied.synchronize()
    # Masks hold infinities, and a run that has diverged is another fault.
    values = np.nan_to_num(entry.values.numpy().astype(np.float64), posinf=0, neginf=0)
    starts = [0, *itertools.accumulate(entry.sizes[:-1])]
    # Unequal weights, so that two histograms of equally many things differ.
    weights = _weights(1 << len(values).bit_length())[: len(values)]
    sums = np.add.reduceat(values * weights, starts)
    return Spread(sums, sums, np.sqrt(np.add.reduceat(values * values, starts)) * _TOLERANCE)


@functools.cache
def _weights(count: int) -> np.ndarray:
    return 0.5 + np.arange(count) * 0.6180339887 % 1


def merge(first: Spreads, second: Spreads) -> Spreads:
    merged = first | second
    for key in first.keys() & second.keys():
        one, other = first[key], second[key]
        if one.low.shape == other.low.shape:
            low, high = np.minimum(one.low, other.low), np.maximum(one.high, other.high)
            merged[key] = Spread(low, high, np.maximum(one.tolerance, other.tolerance))
    return merged


def find_difference(spreads: Spreads) -> Difference | None:
    for key, spread in spreads.items():
        if len(different := np.flatnonzero(spread.high - spread.low > spread.tolerance)):
            return Difference(key, int(different[0]))
    return None
