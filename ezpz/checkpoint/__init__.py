"""In the ranks: checkpoints and weight files. `__init__.pyi` has the names."""

from ezpz._lazy import attach

__getattr__, __dir__ = attach(__name__)
