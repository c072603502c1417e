"""Guesses from a run's shell scripts which of its files they may write.

Nothing shows who changed a file while a shell was running. It counts as the shell's work only if
the time fits and this guess agrees. Either way the job's log has a line, and `--live-path`
overrules.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ezpz.common.text import SCRIPT_LIMIT, read_text
from ezpz.launch.planning.wrappers import SHELL

_WRITE_ALL_ARGUMENTS = frozenset({"mv", "rm", "tee", "touch", "truncate", "curl", "wget", "dd"})
_WRITE_LAST_ARGUMENT = frozenset({"cp", "ln", "install", "rsync", "scp"})
_EDITORS = frozenset({"sed", "perl", "yq"})
_WRITES_ANYTHING = re.compile(
    r"(^| )(git( -C \S+)? (checkout|switch|pull|merge|rebase|reset|restore|stash|apply|clean)"
    r"|patch|make|unzip|tar -?\w*x\w*)( |$)"
)
_DATA = ("*.json*", "*.y*ml", "*.toml", "*.txt", "*.[ct]sv")
_PYTHON = re.compile(r"python[\d.]*")
_EXPANSION = re.compile(r"\$\{(\w+)[^}]*\}|\$(\w+)|\$\([^)]*\)?|`[^`]*`?|\$.")


def is_python(command: Sequence[str]) -> bool:
    return bool(_PYTHON.fullmatch(Path(command[0]).name))


def files_written(
    files: Collection[Path], command: Sequence[str], unwatched: Sequence[str]
) -> set[Path]:
    """Return those of `files` that the command may write, other than through its Python.

    `unwatched` are the scripts that run before any launch, so that even their Python is not seen.
    """
    program = Path(command[0]).name if command else "sh"
    is_shell = re.fullmatch(rf"{SHELL}|.*\.(sh|bash)", program)
    texts = [shlex.join(command), *(command[1:] if "-c" in command else ())] if is_shell else []
    patterns = {*_targets(_with_scripts(texts, files), python_writes=False)}
    if not (is_shell or any(is_python([word]) for word in command)):
        patterns.update(_DATA)  # A program that is no Python may write its own data.
    patterns |= {*_targets(_with_scripts(unwatched, files), python_writes=True)}
    below = {file: os.path.relpath(file).split("/") for file in files}
    return {
        file
        for file, parts in below.items()
        if any(fnmatchcase(part, pattern) for pattern in patterns for part in parts)
    }


def _with_scripts(texts: Sequence[str], files: Collection[Path]) -> list[str]:
    """Add the shell scripts that these texts name, and those that they name."""
    found, scripts = list(texts), {file for file in files if file.suffix in (".sh", ".bash")}
    for text in found:
        named = {script for script in scripts if script.name in text}
        scripts -= named
        found += (read_text(script, SCRIPT_LIMIT, errors="replace") for script in sorted(named))
    return found


def _targets(texts: Sequence[str], python_writes: bool) -> Iterator[str]:
    """Yield a pattern for the name of each file or folder that the scripts may write."""
    values = dict(re.findall(r"\b(\w+)=[\"']?([^\s\"';]+)", "\n".join(texts)))
    for words in (words for text in texts for words in _commands(text)):
        for target in _written_by(words, python_writes):
            known = _EXPANSION.sub(lambda match: values.get(match[1] or match[2], "*"), target)
            name = Path(_EXPANSION.sub("*", known)).name
            if not known.startswith("/dev/"):
                yield name or "*"


def _commands(script: str) -> Iterator[list[str]]:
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


def _written_by(words: list[str], python_writes: bool) -> Iterator[str]:
    redirected = {n + 1 for n, word in enumerate(words[:-1]) if re.fullmatch(r"[&<>|]+", word)}
    yield from (words[n] for n in redirected if re.fullmatch(r"&?>>?\|?", words[n - 1]))
    plain = [word for n, word in enumerate(words) if not {n, n + 1} & redirected]
    if _WRITES_ANYTHING.search(" ".join(plain[:4])):
        yield "*"
    for at, word in enumerate(Path(word).name for word in plain):
        options = [one for one in plain[at + 1 :] if one.startswith("-")]
        arguments = [one.removeprefix("of=") for one in plain[at + 1 :] if one not in options]
        edits = word in _EDITORS and any(re.match(r"-\w*i|--in-?place", one) for one in options)
        if word in _WRITE_ALL_ARGUMENTS or edits:
            yield from arguments[edits:]
        elif word in _WRITE_LAST_ARGUMENT and arguments:
            yield arguments[-1]
        elif python_writes and _PYTHON.fullmatch(word) and not {"launch", "ezpz-launch"} & {*plain}:
            yield from () if "-c" in options and "open(" not in str(arguments) else _DATA
