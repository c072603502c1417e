"""Pipeline stages whose parameters have the same names, which a checkpoint keeps apart."""

import operator
from collections.abc import Iterable

from ezpz import tp
from ezpz.checkpoint.together import Together


def pipeline_stages() -> int:
    return tp.get_pipeline_parallel_world_size() if tp.tensor_parallel_is_initialized() else 1


def pipeline_stage() -> int:
    return tp.get_pipeline_parallel_rank() if pipeline_stages() > 1 else 0


def rank_of_each_stage() -> list[int]:
    return tp.get_pipeline_parallel_ranks() if pipeline_stages() > 1 else [0]


def stages_with_like_names(together: Together, names: Iterable[str]) -> int | None:
    """Return the number of stages if one name means several tensors."""
    if (stages := pipeline_stages()) == 1:
        return None
    own = {(name, tp.get_pipeline_parallel_rank()) for name in names}
    return together.reduce(
        lambda: own, operator.or_, lambda pairs: stages if len(dict(pairs)) < len(pairs) else None
    )


def stage_prefix(stages: int | None) -> str:
    return f"stage{tp.get_pipeline_parallel_rank()}." if stages else ""
