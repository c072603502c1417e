"""Finds a torchrun or Accelerate that a shell script is sure to call, and checks its world."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.node.nested import Nested, find_nested

SHELL = r"(?:ba|da|z|k)?sh"
_MOST_BYTES = 1 << 20
# Such a call gives each task a place of its own, as a node of torchrun's.
_USES_ITS_RANK = r"\$\{?(LOCAL_)?RANK\b"
_IS_CONDITIONAL = r"(\s|\[|(if|elif|else|for|while|until|case|test)\b)"


def find_in_script(command: Sequence[str]) -> Nested | None:
    """Calls that are indented or follow a test are left alone, since a rank may skip them."""
    for line in _script_text(command).replace("\\\n", " ").splitlines():
        if re.match(_IS_CONDITIONAL, line) or re.search(_USES_ITS_RANK, line):
            continue
        for words in _commands(line):
            if (nested := find_nested(words)) and nested.name != "deepspeed":
                return nested._replace(options_at=None)
    return None


def require_one_world(nested: Nested | None, nodes: int) -> None:
    """Refuse a command whose launcher would start a training of its own on each node."""
    if not nested or nodes == 1:
        return
    if nested.name == "deepspeed":
        raise EzpzError(
            "deepspeed would start a job of its own on each node; launch `python3 SCRIPT`, "
            "which DeepSpeed joins through torchrun's variables"
        )
    if nested.confined_by:
        raise EzpzError(f"{nested.warning}, or add -nh 1")


def _script_text(command: Sequence[str]) -> str:
    if re.fullmatch(SHELL, Path(command[0]).name):
        options = list(itertools.takewhile(lambda word: word.startswith("-"), command[1:]))
        operand = "".join(command[1 + len(options) :][:1])
        is_inline = any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in options)
        return operand if is_inline else _read(operand)
    text = _read(command[0]) if "/" in command[0] else ""
    return text if re.match(rf"#!.*[/ ]{SHELL}\b", text) else ""


def _read(name: str) -> str:
    try:
        if not Path(name).is_file() or Path(name).stat().st_size > _MOST_BYTES:
            return ""
        return Path(name).read_text(errors="replace")
    except OSError:  # It may be in the image.
        return ""


def _commands(line: str) -> Iterator[list[str]]:
    if not re.search("torchrun|accelerate|torch.distributed", line):
        return
    lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    try:
        tokens = [*lexer, ";"]
    except ValueError:  # A quotation that goes on in the next line.
        return
    words: list[str] = []
    for token in tokens:
        if token.strip(";&|"):
            words.append(token)
        elif words and re.match(_IS_CONDITIONAL, words[0]):
            return
        else:
            yield words
            words = []
