"""Model FLOPs utilisation (MFU): the share of a device's peak speed that training reaches.

`counter` counts a real step, `estimate` a pass over fake tensors, and `peaks` knows the devices.
"""

from ezpz.flops.counter import FlopCounter
from ezpz.flops.estimate import estimate_model_flops, try_estimate
from ezpz.flops.peaks import compute_mfu, get_peak_flops

__all__ = ["FlopCounter", "compute_mfu", "estimate_model_flops", "get_peak_flops", "try_estimate"]
