"""Searches what is about to be published, also for the shapes of tokens and keys."""

import bz2
import contextlib
import functools
import gzip
import importlib
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ezpz.common.secrets import (
    TOKEN_PATTERNS,
    SecretFinding,
    find_known_secret,
    find_secret_by_name,
    is_allowlisted_at,
    secret_finding_at,
)

# Not its tests of entropy and keywords, which take every lock file's hashes for secrets.
_DETECTORS = {
    "aws": "AWSKeyDetector",
    "azure_storage_key": "AzureStorageKeyDetector",
    "github_token": "GitHubTokenDetector",
    "gitlab_token": "GitLabTokenDetector",
    "jwt": "JwtTokenDetector",
    "npm": "NpmDetector",
    "openai": "OpenAIDetector",
    "private_key": "PrivateKeyDetector",
    "pypi_token": "PypiTokenDetector",
    "sendgrid": "SendGridDetector",
    "slack": "SlackDetector",
    "stripe": "StripeDetector",
}
_SHAPES_THAT_IT_LACKS = TOKEN_PATTERNS | {"a private key": r"BEGIN ENCRYPTED PRIVATE\sKEY"}
LARGEST_READ = 16 << 20
"""Beyond this, a file is searched only for known values, which is as quick as reading it."""
_OVERLAP = 4096
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


@functools.cache
def _detectors() -> list[Any]:
    modules = {
        name: importlib.import_module(f"detect_secrets.plugins.{name}") for name in _DETECTORS
    }
    return [getattr(modules[module], name)() for module, name in _DETECTORS.items()]


def _find_shape(text: str) -> SecretFinding | None:
    for what, shape in _SHAPES_THAT_IT_LACKS.items():
        for found in re.finditer(shape, text):
            if not is_allowlisted_at(text, found.start()):
                return secret_finding_at(text, found.start(), what)
    for detector in _detectors():
        for found in (found for shape in detector.denylist for found in shape.finditer(text)):
            # Unlike its analyze_line, this never asks the token's server.
            if any(detector.analyze_string(found[0])) and not is_allowlisted_at(
                text, found.start()
            ):
                return secret_finding_at(
                    text, found.start(), f"the shape of: {detector.secret_type}"
                )
    return None


def _text_of(content: bytes) -> str:
    """Without its zeros, UTF-16 reads like the rest."""
    return content.replace(b"\0", b"").decode(errors="replace")


def find_secret(content: bytes, name: str, known: Sequence[str]) -> SecretFinding | None:
    text = _text_of(content)
    return find_known_secret(text, known) or _find_shape(text) or find_secret_by_name(text, name)


def _compressed_in(file: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the names and contents of what it holds compressed, up to `LARGEST_READ` in all."""
    with file.open("rb") as stream:
        head = stream.read(8)
    # What cannot be unpacked is searched as it is. zipfile's error for a password is RuntimeError.
    damage = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
    with contextlib.suppress(*damage):
        for magic, opener in _OPENERS.items():
            if head.startswith(magic):
                with opener(file) as stream:
                    yield file.stem, stream.read(LARGEST_READ)
        if head.startswith(b"PK\3\4"):
            room = LARGEST_READ
            with zipfile.ZipFile(file) as archive:
                for entry in sorted(archive.infolist(), key=lambda entry: entry.file_size):
                    if entry.compress_type != zipfile.ZIP_STORED and room:
                        with archive.open(entry) as member:
                            room -= len(content := member.read(room))
                        yield entry.filename, content


def find_secret_in_file(file: Path, name: str, known: Sequence[str]) -> SecretFinding | None:
    for inner, content in _compressed_in(file):
        if finding := find_secret(content, inner, known):
            return finding._replace(what=f"{finding.what}, in the compressed {inner}")
    with file.open("rb") as stream:
        finding, lines, tail = find_secret(block := stream.read(LARGEST_READ), name, known), 0, b""
        while not finding and known and len(block) == LARGEST_READ:
            lines += (tail + block)[:-_OVERLAP].count(b"\n")
            tail, block = block[-_OVERLAP:], stream.read(LARGEST_READ)
            finding = find_known_secret(_text_of(tail + block), known)
    return finding and finding._replace(line=lines + finding.line)
