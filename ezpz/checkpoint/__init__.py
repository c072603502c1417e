"""Saves and loads a training's state on all ranks. `__init__.pyi` lists the public names.

`saving` and `loading` have the two calls. They split objects into `parts` (see also
`optimizer_state`), pickle `rank_state`, and write a `snapshot` whose `replicas` are compared.
`export` writes weights for other programs. The files themselves are the job of
`ezpz.checkpoint_io`.
"""

from ezpz._lazy import lazy_import_hooks

__getattr__, __dir__ = lazy_import_hooks(__name__)
