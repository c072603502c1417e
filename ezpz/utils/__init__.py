"""Small helpers for training programs. `__init__.pyi` lists the public names.

Users call `formatting`, `memory`, `timing`, `debugging` and `deepspeed`. Metrics, trackers and
checkpoints share `conversion`, `measured_values` and `run_identity`.
"""

from ezpz._lazy import lazy_import_hooks

__getattr__, __dir__ = lazy_import_hooks(__name__)
