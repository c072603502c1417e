"""Distributed PyTorch in pinned containers. `__init__.pyi` lists the public names."""

import os

from ezpz._lazy import lazy_import_hooks
from ezpz._version import __version__

os.environ["EZPZ_VERSION"] = __version__
__getattr__, __dir__ = lazy_import_hooks(__name__)
