"""Runs several tests' functions in one launch of ranks, since torch takes seconds to warm up."""

import contextlib
import inspect
import io
import runpy
import traceback
from pathlib import Path

from ranks import on_ranks


class SharedLaunch:
    """The functions of one test file that run, one after another, on the same ranks.

    Each starts in an empty folder with no process group. It must leave no patch behind, and must
    let the ranks end together: a function that does not needs `on_ranks`.
    """

    def __init__(self, ranks):
        self._ranks, self._cases, self._outcomes = ranks, [], None

    def case(self, *arguments):
        """Decorate a module-level function that a test will `run` with these arguments."""

        def register(function):
            self._cases.append((inspect.getfile(function), function.__name__, arguments))
            return function

        return register

    def run(self, function, *arguments):
        """Do as `on_ranks` does. The first call runs every case."""
        if self._outcomes is None:
            try:
                self._outcomes = on_ranks(self._ranks, _run_cases, self._cases, timeout=600)
            except AssertionError as error:  # Once, and not again for each test.
                self._outcomes = error
        assert isinstance(self._outcomes, list), self._outcomes
        index = self._cases.index((inspect.getfile(function), function.__name__, arguments))
        values, outputs, failures = zip(*(own[index] for own in self._outcomes), strict=True)
        print("".join(outputs), end="")
        assert not any(failures), "\n".join(filter(None, failures))
        return list(values)


def _run_cases(cases):
    import ezpz

    functions, outcomes = runpy.run_path(cases[0][0]), []
    for index, (_, name, arguments) in enumerate(cases):
        folder = Path(f"case-{index}")
        folder.mkdir(exist_ok=True)
        value = failure = None
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as out:
            try:
                value = functions[name](*arguments)
            except BaseException:  # noqa: BLE001 (pytest's failures too)
                failure = f"rank {ezpz.get_rank()}: {traceback.format_exc()}"
                ezpz.cleanup()  # During an exception it waits for no other rank.
            ezpz.cleanup()
        outcomes.append((value, out.getvalue(), failure))
    return outcomes
