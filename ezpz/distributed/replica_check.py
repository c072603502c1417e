"""Notices when tensors that should be equal on all ranks are not.

A tensor is compared by a checksum of a few hundred of its values, which are other ones each time.
Values on a GPU are read one comparison later, so that the host never waits for the device.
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


class _Range(NamedTuple):
    """The lowest and highest checksums among some ranks, with one entry for each tensor."""

    low: np.ndarray
    high: np.ndarray
    tolerance: np.ndarray


ChecksumRanges = dict[Hashable, _Range]
ReplicaMismatch = tuple[Hashable, int]
"""A key, and the index among its tensors of one that differs between ranks."""


@dataclasses.dataclass
class _Samples:
    values: torch.Tensor
    sizes: list[int]
    explain: Callable[[int], str]
    copied: Any = None
    """The event after which `values` has arrived on the host."""


class ReplicaCheck:
    """Checks by sampled checksums that a replicated tensor is equal on all ranks that have it."""

    def __init__(self) -> None:
        self._sampled: dict[Hashable, _Samples] = {}
        self._in_transit: dict[Hashable, _Samples] = {}
        self._reported: dict[Hashable, _Samples] = {}
        self._round = 0

    @torch.no_grad()
    def sample_tensors(
        self,
        key: Hashable,
        tensors: Sequence[torch.Tensor],
        explain: Callable[[int], str],
        accumulate: bool = False,
    ) -> None:
        """Sample tensors to compare across ranks. `explain(n)` is the error if the n-th differs."""
        if not tensors or _is_capturing():
            return
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
        samples = [self._sample_one(tensor, device) for tensor in tensors]
        values = torch.cat(samples).float()
        earlier = self._sampled.get(key) if accumulate else None
        if earlier and earlier.values.shape == values.shape:
            values = values + earlier.values.to(device)
        self._sampled[key] = _Samples(values, [sample.numel() for sample in samples], explain)

    def _sample_one(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        is_usual = tensor.dtype in _USUAL_TYPES and not tensor.is_sparse and tensor.is_contiguous()
        if not is_usual:
            tensor = tensor.to_dense().contiguous()
        size = tensor.numel()
        if not size:
            return torch.zeros(1, device=device)
        stride = size // _SAMPLES | 1  # Odd, so that it does not follow one column.
        first = self._round % stride
        count = (size - first + stride - 1) // stride
        sample = tensor.as_strided((count,), (stride,), tensor.storage_offset() + first)
        if not is_usual:
            sample = sample.real + sample.imag if sample.is_complex() else sample.float()
        return sample if sample.device == device else sample.to(device)

    def shift_sampled_elements(self) -> None:
        """Move on to other elements of each tensor for later checksums. All ranks must do so."""
        self._round += 1

    def checksums(self, wait: bool) -> ChecksumRanges:
        """Return the sampled tensors' checksums. Without `wait`, GPU tensors' come a call later."""
        if _is_capturing():
            return {}
        ready, self._in_transit = self._in_transit, {}
        for key, entry in self._sampled.items():
            if wait or entry.values.is_cpu:
                entry.values = entry.values.cpu()
                ready[key] = entry
                continue
            entry.copied = torch.get_device_module(entry.values.device).Event()
            entry.values = entry.values.to("cpu", non_blocking=True)
            entry.copied.record()
            self._in_transit[key] = entry
        self._sampled, self._reported = {}, ready
        return {key: _checksums_of(entry) for key, entry in ready.items()}

    def explain_mismatch(self, mismatch: ReplicaMismatch) -> str:
        """Return the error for a tensor that differs between ranks, and forget all samples."""
        self._sampled, self._in_transit = {}, {}
        key, index = mismatch
        entry = self._reported.get(key)
        if entry and index < len(entry.sizes):
            return entry.explain(index)
        return "the model differs between ranks; another rank's error names the tensor"


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _checksums_of(entry: _Samples) -> _Range:
    if entry.copied:
        entry.copied.synchronize()
    # Masks hold infinities, and a run that has diverged is another fault.
    values = np.nan_to_num(entry.values.numpy().astype(np.float64), posinf=0, neginf=0)
    starts = [0, *itertools.accumulate(entry.sizes[:-1])]
    # Unequal weights, so that two histograms of equally many things differ.
    weights = _weights(1 << len(values).bit_length())[: len(values)]
    sums = np.add.reduceat(values * weights, starts)
    return _Range(sums, sums, np.sqrt(np.add.reduceat(values * values, starts)) * _TOLERANCE)


@functools.cache
def _weights(count: int) -> np.ndarray:
    return 0.5 + np.arange(count) * 0.6180339887 % 1


def merge_checksum_ranges(first: ChecksumRanges, second: ChecksumRanges) -> ChecksumRanges:
    """Merge two sets of ranks' lowest and highest checksums of each replicated tensor."""
    merged = first | second
    for key in first.keys() & second.keys():
        one, other = first[key], second[key]
        if one.low.shape == other.low.shape:
            low, high = np.minimum(one.low, other.low), np.maximum(one.high, other.high)
            merged[key] = _Range(low, high, np.maximum(one.tolerance, other.tolerance))
    return merged


def find_replica_mismatch(ranges: ChecksumRanges) -> ReplicaMismatch | None:
    """Return the first tensor whose checksums differ between ranks by more than rounding."""
    for key, (low, high, tolerance) in ranges.items():
        different = np.flatnonzero(high - low > tolerance)
        if len(different):
            return key, int(different[0])
    return None
