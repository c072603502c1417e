"""Saves and loads a training's state on all ranks. `__init__.pyi` lists the public names.

`loop` has `steps`, which follows its `data`, and saves when `pacing` says so, to the nodes'
`memory` and to disk. `saving` and `loading` have the two calls for the disk. They split objects
into `parts` (see also `optimizer_state`), pickle `rank_state`, and write a `snapshot` whose
`replicas` are compared. `planning` says which rank writes what, and `pruning` removes old steps.
`export` writes weights for other programs. The files themselves are the
job of `ezpz.checkpoint_io`.
"""

from ezpz._lazy import lazy_import_hooks

__getattr__, __dir__ = lazy_import_hooks(__name__)
