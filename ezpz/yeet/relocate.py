"""Makes a copied venv or conda environment run from its new place, by rewriting the old path."""

import contextlib
import mmap
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ezpz.common.text import InputError, LimitError, read_json

# A package is built under a path this long, so its binaries have room for any other as long.
_PLACEHOLDER_BYTES = 255


def files_with_conda_prefix(root: Path) -> set[Path]:
    """Return the files into which conda wrote the environment's path, but none behind a link."""
    real = root.resolve()
    names = (name for record in root.glob("conda-meta/*.json") for name in _rewritten(record))
    inside = (name for name in names if not name.is_absolute())
    plain = (name for name in inside if (root / name).resolve() == real / name)
    return {root / name for name in plain if (root / name).is_file()}


def _rewritten(record: Path) -> Iterator[Path]:
    # A record in another form leaves its package as it is.
    try:
        content = read_json(record)
    except LimitError:
        raise
    except InputError:
        return
    with contextlib.suppress(LookupError, TypeError):
        for entry in content["paths_data"]["paths"]:
            # conda names the placeholder; mamba only shows that the file changed.
            digests = {entry[key] for key in ("sha256", "sha256_in_prefix") if key in entry}
            if "prefix_placeholder" in entry or len(digests) > 1:
                yield Path(entry["_path"])


def replace_prefix_in_binary(file: Path, old: re.Pattern[bytes], new: bytes) -> None:
    """Replace a conda environment's old path in a binary's C strings, within conda's padding."""
    status = file.stat()
    # macOS kills a program that no longer matches its signature.
    if len(new) > _PLACEHOLDER_BYTES or not status.st_size or sys.platform == "darwin":
        return
    file.chmod(0o600)
    with file.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as content:
        spans = [found.span() for found in re.finditer(old.pattern + rb"[^\0]*\0+", content)]
        for start, end in spans:
            string = old.sub(lambda _: new, content[start:end].rstrip(b"\0"))
            if len(string) < end - start:
                content[start:end] = string.ljust(end - start, b"\0")
    file.chmod(status.st_mode)


_MAX_SCRIPT_BYTES = 1 << 20
_ACTIVATED = re.compile(rb"""VIRTUAL_ENV=(?:"(/[^"$\n]+)"|'(/[^'\n]+)'|(/\S+))""")
_SHEBANG = re.compile(rb"#!(/[^\n]*?)/bin/python[^\s/]*")


def is_venv_or_conda_env(root: Path) -> bool:
    """Whether a folder is a venv or a conda environment."""
    return (root / "pyvenv.cfg").is_file() or (root / "conda-meta").is_dir()


def relocate_environment(root: Path, new: Path, old: Iterable[str]) -> None:
    """Rewrite the paths inside the venv or conda environment `root`, which is to move to `new`.

    `old` lists its earlier paths, where they are known.
    """
    from_conda = files_with_conda_prefix(root)
    scripts = _scripts(root, from_conda) if is_venv_or_conda_env(root) else {}
    prefixes = {os.fsencode(path) for path in old} | _recorded_prefixes(root, scripts)
    prefixes -= {b"/", os.fsencode(new)}
    if not prefixes:
        return
    alternatives = b"|".join(map(re.escape, sorted(prefixes, key=len, reverse=True)))
    # conda also writes it in the middle of a word, as in -L/path.
    anywhere = re.compile(rb"(?:" + alternatives + rb")(?![\w.-])")
    pattern = re.compile(rb"(?<![\w./-])" + anywhere.pattern)

    def moved(text: bytes, where: re.Pattern[bytes] = pattern) -> bytes:
        return where.sub(lambda _: os.fsencode(new), text)

    for file in from_conda - scripts.keys():
        replace_prefix_in_binary(file, anywhere, os.fsencode(new))
    for file, text in scripts.items():
        if (changed := moved(text, anywhere if file in from_conda else pattern)) != text:
            mode = file.stat().st_mode
            file.unlink()
            file.write_bytes(_runnable(changed, new))
            file.chmod(mode)
    for folder, subfolders, files in os.walk(root):
        for link in filter(Path.is_symlink, (Path(folder, name) for name in subfolders + files)):
            if pattern.match(target := os.fsencode(link.readlink())):
                link.unlink()
                link.symlink_to(os.fsdecode(moved(target)))


def _scripts(root: Path, others: Iterable[Path]) -> dict[Path, bytes]:
    # Never through a link, which could lead out of the folder.
    files = [root / "pyvenv.cfg", *(() if (root / "bin").is_symlink() else root.glob("bin/*"))]
    plain = (file for file in (*files, *others) if file.is_file() and not file.is_symlink())
    texts = ((f, f.read_bytes()) for f in plain if f.stat().st_size <= _MAX_SCRIPT_BYTES)
    return {file: text for file, text in texts if b"\0" not in text}


def _recorded_prefixes(root: Path, scripts: dict[Path, bytes]) -> set[bytes]:
    """An archive does not say where it was packed, but its scripts do."""
    activate = scripts.get(root / "bin/activate", b"")
    found = {b"".join(groups) for groups in _ACTIVATED.findall(activate)}
    names = {os.fsencode(root.name), *(prefix.rpartition(b"/")[2] for prefix in found)}
    for file, text in scripts.items():
        match = _SHEBANG.match(text)
        if match and (match[1].rpartition(b"/")[2] in names or (file.name == "pip" and not found)):
            found.add(match[1])
    return found - {b"/usr"}


def _runnable(script: bytes, new: Path) -> bytes:
    """A `#!` line cannot hold a space or a long path, so the shell starts Python instead."""
    if " " not in str(new) and len(os.fsencode(new)) < 100:
        return script
    if not (match := _SHEBANG.match(script)):
        bare = b"VIRTUAL_ENV=" + os.fsencode(new)
        return script.replace(bare, b"VIRTUAL_ENV=" + os.fsencode(shlex.quote(str(new))))
    python = os.fsencode(shlex.quote(os.fsdecode(match[0][2:])))
    body = script.partition(b"\n")[2]
    return b"#!/bin/sh\n'''exec' " + python + b""" "$0" "$@"\n' '''\n""" + body
