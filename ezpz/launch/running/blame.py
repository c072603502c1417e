"""Tells the fault of a node from that of the program, which most nodes have or a spare repeats."""

from collections.abc import Mapping
from typing import NamedTuple

from ezpz.node.reasons import is_exception


class RankError(NamedTuple):
    status: int | None
    """None if ezpz ended the rank, which says nothing about its own state."""
    said: str
    """Without its numbers."""

    def is_repeated_by(self, other: "RankError") -> bool:
        # With stderr sent elsewhere, a rank's error and those that it causes all look like this.
        if self == (1, ""):
            return False
        if self.said != other.said:
            return False
        # A rank can take long to get from its traceback to its exit.
        has_raised = is_exception(self.said) and self.status in range(128)
        return has_raised or self.status == other.status


class Symptom(NamedTuple):
    """A failure with no host's name in it, so that attempts on other nodes can be compared."""

    places: frozenset[int]
    """Where in the job it showed: the nodes' positions, or the odd ranks of a hang."""
    what: str


def symptom_of(error: RankError, node: int, by_node: Mapping[int, set[RankError]]) -> Symptom:
    alike = set(filter(error.is_repeated_by, set().union(*by_node.values())))
    places = (at for at, errors in by_node.items() if not errors.isdisjoint(alike))
    return Symptom(frozenset({node, *places}), f"{error.status} {error.said}")


def is_on_most_nodes(symptom: Symptom, nodes: int) -> bool:
    return len(symptom.places) > max(1, nodes / 2)
