"""Slurm's bracket notation for lists of hosts (`n[01-04,07],gpu5`)."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

from ezpz.common.errors import EzpzError

MAX_HOSTS = 1_000_000

_LONGEST_BRIEF, _MOST_BRACKETS = 300, 100
_ITEM = re.compile(r"(?:[^,\[\]]++|\[[^\[\]]*+\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NAME = re.compile(r"\w[\w.@-]*", re.ASCII)
_NUMBERED = re.compile(r"(.*?)([0-9]+)")


def count(hostlist: str) -> int:
    """Return how many names `hostlist` has, without making them."""
    if _NAME.fullmatch(hostlist):
        return 1
    if _ITEM.sub("", hostlist).strip(","):
        raise EzpzError(f"unbalanced brackets in {hostlist[:80]!r}; write a list as n[1-4,7],gpu5")
    if any(item.count("[") > _MOST_BRACKETS for item in _ITEM.findall(hostlist)):
        raise EzpzError(
            f"{hostlist[:80]!r} has over {_MOST_BRACKETS} ranges in a name, the limit; list it"
        )
    return sum(
        math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in _split_item(item)[1])
        for item in _ITEM.findall(hostlist)
    )


def expand(hostlist: str) -> list[str]:
    """Return the names in `hostlist`, in order. Several brackets in one name multiply."""
    if _NAME.fullmatch(hostlist):
        return [hostlist]
    if (total := count(hostlist)) > MAX_HOSTS:
        raise EzpzError(
            f"{hostlist[:80]!r} names {total:,} hosts and the limit is {MAX_HOSTS:,}; "
            "check its ranges"
        )
    names = []
    for literals, brackets in map(_split_item, _ITEM.findall(hostlist)):
        choices = [
            [f"{number:0{width}}" for numbers, width in ranges for number in numbers]
            for ranges in brackets
        ]
        for chosen in itertools.product(*choices):
            names.append("".join(a + b for a, b in zip(literals, (*chosen, ""), strict=True)))
    return names


def _split_item(item: str) -> tuple[list[str], list[list[tuple[range, int]]]]:
    pieces = re.split(r"[\[\]]", item)
    literals, brackets = pieces[::2], pieces[1::2]
    if not _NAME.fullmatch("0".join(literals)):
        raise EzpzError(f"{item[:80]!r} is not a host name; use letters, digits, '.', '-' and '_'")
    return literals, [[_parse_range(text) for text in inside.split(",")] for inside in brackets]


def _parse_range(text: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(text)
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not match or not numbers:
        raise EzpzError(f"[{text[:80]}] is not a range of hosts; write it low to high, as n[1-4]")
    return numbers, len(match[1])


def fold(hosts: Iterable[str]) -> str:
    """Return a short list that `expand` turns back into `hosts`, order included."""
    items = []
    for (prefix, numbered), group in itertools.groupby(hosts, key=_prefix):
        names = list(group)
        if numbered and len(names) > 1:
            items.append(f"{prefix}[{_fold_numbers([name[len(prefix) :] for name in names])}]")
        else:
            items += names
    return ",".join(items)


def brief(hosts: Sequence[str]) -> str:
    """Fold for a message. Names that do not fold, such as Aurora's, would fill a screen."""
    if len(folded := fold(hosts)) <= _LONGEST_BRIEF:
        return folded
    return f"{fold(hosts[:8])} and {len(hosts) - 8:,} more" if len(hosts) > 8 else folded


def _prefix(host: str) -> tuple[str, bool]:
    match = _NUMBERED.fullmatch(host)
    return (match[1], True) if match else (host, False)


def _fold_numbers(numbers: Sequence[str]) -> str:
    runs = [[numbers[0], numbers[0]]]
    for number in numbers[1:]:
        first, last = runs[-1]
        if number == f"{int(last) + 1:0{len(first)}}":
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
