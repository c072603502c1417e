"""MERGED"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

# MERGED from ezpz.cli.options


def is_project_image(image: str | None) -> bool:
    return image in (".", "./")


# MERGED from ezpz.launch.planning.data

_SEPARATORS = re.compile(r"[=,:\[\]'\"]")


def paths_in_argument(word: str, cwd: Path) -> Iterator[Path]:
    """Yield what may be a path: the word, or a value in `--data=A`, `data.files=[A,B]` or `A,B`."""
    if "\n" in word or "\0" in word or "://" in word.replace("file://", "") or len(word) > 4096:
        return
    whole = [
        text for text in (word, word.partition("=")[2]) if text and os.path.lexists(cwd / text)
    ]
    for text in whole or _SEPARATORS.split(word.replace("file://", "")):
        if text.startswith(("/", "../")) or (
            text and os.path.lexists(cwd / text.partition("/")[0])
        ):
            yield cwd / text


# MERGED from ezpz.launch.planning.wrappers

SHELL_PATTERN = r"(?:ba|da|z|k)?sh"


# MERGED from ezpz.launch.submit.shell_writes

PYTHON_PATTERN = re.compile(r"python[\d.]*")


def is_python(command: Sequence[str]) -> bool:
    return bool(PYTHON_PATTERN.fullmatch(Path(command[0]).name))


def split_shell_commands(script: str) -> Iterator[list[str]]:
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|<>")
        lexer.whitespace_split = True
        try:
            tokens = [*lexer, ";"]
        except ValueError:  # A quotation that goes on in the next line.
            tokens = [*line.split(), ";"]
        words: list[str] = []
        for token in tokens:
            if token.strip(";&|") or not token:
                words.append(token)
            else:
                yield words
                words = []
