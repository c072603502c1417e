"""In the ranks: formatting, memory, timers and debugging. `__init__.pyi` has the names."""

from ezpz._lazy import attach

__getattr__, __dir__ = attach(__name__)
