"""Reads a user's command line: the paths in it, the kind of program, and its shell commands."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

SHELL_PATTERN = r"(?:ba|da|z|k)?sh"
PYTHON_PATTERN = re.compile(r"python[\d.]*")

_SEPARATORS = re.compile(r"[=,:\[\]'\"]")


def means_project_image(image: str | None) -> bool:
    """Return whether `--image` is `.`, which stands for the image of the current project."""
    return image in (".", "./")


def runs_python(command: Sequence[str]) -> bool:
    """Return whether a command's program is a Python interpreter, going by its name."""
    return bool(PYTHON_PATTERN.fullmatch(Path(command[0]).name))


def paths_in_argument(word: str, cwd: Path) -> Iterator[Path]:
    """Yield the paths that an argument may name, as in `A`, `--data=A` or `data.files=[A,B]`."""
    without_scheme = word.replace("file://", "")
    if "\n" in word or "\0" in word or "://" in without_scheme or len(word) > 4096:
        return

    def exists(text: str) -> bool:
        return bool(text) and os.path.lexists(cwd / text)

    unsplit = list(filter(exists, (word, word.partition("=")[2])))
    for text in unsplit or _SEPARATORS.split(without_scheme):
        if text.startswith(("/", "../")) or exists(text.partition("/")[0]):
            yield cwd / text


def split_shell_commands(script: str, skip_unclosed: bool = False) -> Iterator[list[str]]:
    """Yield the words of each simple command in a shell script, with its redirections.

    A line whose quotation goes on in the next is split at spaces, or else skipped.
    """
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|<>")
        lexer.whitespace_split = True
        try:
            tokens = [*lexer, ";"]
        except ValueError:
            tokens = [] if skip_unclosed else [*line.split(), ";"]
        words: list[str] = []
        for token in tokens:
            if token.strip(";&|") or not token:
                words.append(token)
            else:
                yield words
                words = []
