"""Sorts the words after `ezpz launch` into its own options, the launcher's, and the command."""

import difflib
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ezpz.common.errors import EzpzError

_DISTINCT = (
    *("--image", "--dry-run", "--hostfile", "--engine", "--fabric", "--retries"),
    *("--auto-retry", "--spare-nodes", "--log-dir"),
)
_ATTACHED = re.compile(r"(-np?|-ppn|-nh|-N)([0-9]+)|(-x)=?([A-Z_]\w*=.*)", re.DOTALL)
_PLACES_RANKS = re.compile(
    r"-N[0-9]*|-[wfH]|--?(nodes|ntasks(-per-node)?|distribution|nodelist|exclude|hosts?"
    r"|machinefile|map-by|npernode|perhost)"
)
_OF_TORCHRUN = {
    r"--(master[-_](addr|port)|rdzv[-_]\w+|node[-_]rank|standalone)": "leave it out",
    r"--max[-_]restarts": "write --retries",
}


class UsageError(EzpzError):
    exit_status = 2


@dataclass
class Words:
    own: list[str] = field(default_factory=list)
    launcher: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)


def sort_launch_words(
    words: Sequence[str], takes_value: Mapping[str, bool], refuses_placement: bool = True
) -> Words:
    """`takes_value` has each option of ezpz, and says whether a value follows it."""
    result, rest = Words(), list(words)
    after_unknown_flag = False
    while rest and rest[0] not in ("--", "-m"):
        if _take_own(rest, takes_value, result.own):
            after_unknown_flag = False
        elif rest[0].startswith("-"):
            _refuse_misspelling(rest[0], takes_value)
            _refuse_torchruns(rest[0])
            if refuses_placement:
                _refuse_placement(rest[0])
            after_unknown_flag = "=" not in rest[0]
            result.launcher.append(rest.pop(0))
        elif after_unknown_flag and ("--" in rest or not shutil.which(rest[0])):
            result.launcher.append(rest.pop(0))
        else:
            break

    if rest[:1] == ["--"]:
        del rest[0]
        # No program's name starts with a dash, so this is `-- LAUNCHER FLAGS -- COMMAND`.
        if rest and rest[0].startswith("-") and rest[0] != "-m" and "--" in rest:
            end = rest.index("--")
            flags = sort_launch_words(rest[: end + 1], takes_value)
            result.own += flags.own
            result.launcher += flags.launcher
            del rest[: end + 1]
    result.command = rest
    return result


def sort_test_words(words: Sequence[str], takes_value: Mapping[str, bool]) -> Words:
    """Everything that is not an option of ezpz is for the training script."""
    result, rest = Words(), list(words)
    while rest and rest[0] != "--":
        if not _take_own(rest, takes_value, result.own):
            _refuse_misspelling(rest[0], takes_value)
            _refuse_placement(rest[0])
            result.command.append(rest.pop(0))
    result.command += rest[1:]
    return result


def _take_own(rest: list[str], takes_value: Mapping[str, bool], own: list[str]) -> bool:
    if attached := _ATTACHED.fullmatch(rest[0]):
        rest[:1] = filter(None, attached.groups())
    name, equals, _ = rest[0].partition("=")
    if name == "--print-source":
        raise UsageError(f"{name} is not supported by this ezpz; leave it out")
    if name not in takes_value:
        return False
    count = 2 if takes_value[name] and not equals else 1
    if count == 2 and rest[1:2] in ([], ["--"]):
        raise UsageError(f"{name} needs a value; see --help")
    own += rest[:count]
    del rest[:count]
    # The original's `--filter A B -- command`.
    while name == "--filter" and _has_more_values(rest):
        own += [name, rest.pop(0)]
    return True


def _has_more_values(rest: Sequence[str]) -> bool:
    return "--" in rest and not rest[0].startswith("-") and not shutil.which(rest[0])


def _refuse_misspelling(word: str, options: Mapping[str, bool]) -> None:
    # Only options that no launcher has a look-alike of.
    distinct = [name for name in _DISTINCT if name in options]
    name = word.partition("=")[0]
    if name.startswith("--") and (near := difflib.get_close_matches(name, distinct, 1, 0.83)):
        raise UsageError(f"unknown option {name}; did you mean {near[0]}?")


def _refuse_placement(word: str) -> None:
    if _PLACES_RANKS.fullmatch(name := word.partition("=")[0]):
        raise UsageError(
            f"{name} would move the ranks behind ezpz's back; use -np, -ppn, --nhosts or --hostfile"
        )


def _refuse_torchruns(word: str) -> None:
    name = word.partition("=")[0]
    for pattern, remedy in _OF_TORCHRUN.items():
        if re.fullmatch(pattern, name):
            raise UsageError(f"{name} is torchrun's, and ezpz starts the ranks itself; {remedy}")
