"""In the ranks: FLOPs of a model, peaks of devices, and their ratio, the MFU."""

from ezpz.flops.counter import FlopCounter
from ezpz.flops.estimate import estimate_model_flops, try_estimate
from ezpz.flops.peaks import compute_mfu, get_peak_flops

__all__ = ["FlopCounter", "compute_mfu", "estimate_model_flops", "get_peak_flops", "try_estimate"]
