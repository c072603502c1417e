"""Runs code on all ranks so that if it fails on one, all raise and none is left waiting."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from ezpz.checkpoint_io.checksums import CheckpointDamaged
from ezpz.common.errors import EzpzError, is_disk_full
from ezpz.distributed.process_groups import get_collective_timeout
from ezpz.distributed.tcp_tree import get_tcp_tree

T = TypeVar("T")
R = TypeVar("R")


class AllRanksRunner:
    """Runs a function on all ranks; if it fails on any, the same error is raised on all.

    Errors name `call`, the public function, and begin with `failure`, such as "cannot load X".
    """

    def __init__(self, call: str, failure: str) -> None:
        self._tree, self._failure = get_tcp_tree(call), failure
        self.rank, self.size = self._tree.rank, self._tree.size

    def on_rank_zero(self, action: Callable[[], R]) -> R:
        """Run `action` on rank 0 once all ranks have arrived, and return its result on all."""
        return self.run_and_reduce(lambda: None, lambda *_: None, lambda _: action())

    def on_every_rank(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank, and return this rank's result once all have succeeded."""
        own: list[T] = []
        self.run_and_reduce(lambda: own.append(action()), lambda *_: None, lambda _: None)
        return own[0]

    def run_and_scatter(self, action: Callable[[], T], decide: Callable[[list[T]], list[R]]) -> R:
        """Run `action` on every rank, and return this rank's item of rank 0's `decide(results)`."""
        shares: dict[int, R] = self.run_and_reduce(
            lambda: [action()],
            operator.add,
            lambda results: dict(enumerate(decide(results))),
            lambda shares, ranks: {rank: shares[rank] for rank in ranks},
        )
        return shares[self.rank]

    def run_and_reduce(
        self,
        action: Callable[[], T],
        combine: Callable[[T, T], T],
        decide: Callable[[T], R],
        narrow: Callable[[R, range], R] = lambda result, _: result,
    ) -> R:
        """Run `action` on every rank, `combine` the results, and return what rank 0 `decide`s.

        `narrow` cuts the decision down to what a range of ranks needs, on its way to them.
        """
        causes: list[BaseException] = []

        def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
            for earlier in arguments:
                if isinstance(earlier, EzpzError):
                    return earlier
            try:
                return function(*arguments)
            except Exception as error:  # noqa: BLE001 (all raise it)
                causes.append(error)
                return self._explain(error)

        result = self._tree.exchange(
            attempt(action),
            lambda first, second: attempt(combine, first, second),
            lambda whole: attempt(decide, whole),
            get_collective_timeout().total_seconds(),
            lambda result, ranks: attempt(narrow, result, ranks),
        )
        if isinstance(result, EzpzError):
            raise result from (causes[0] if causes else None)
        return result  # type: ignore[no-any-return]

    def _explain(self, error: BaseException) -> EzpzError:
        if isinstance(error, CheckpointDamaged):
            return CheckpointDamaged(str(error))
        if isinstance(error, EzpzError):
            return EzpzError(str(error))
        # torch.save hides the disk's error behind one of its own.
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):
            cause = cause.__context__
        if cause and is_disk_full(cause):
            remedy = "; free some space, or keep fewer checkpoints"
        elif cause:
            remedy = "; check its permissions and quota, and that every node sees it"
        else:
            remedy = ""
        shown = cause or f"{type(error).__name__}: {error}"
        return EzpzError(f"{self._failure} (rank {self.rank}: {shown}){remedy}")
