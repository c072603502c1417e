"""Searches files that are about to be published for secrets.

This is slower and more thorough than `common.secrets`: it adds the detectors of detect-secrets,
and looks inside compressed files.
"""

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

from ezpz.common import secrets
from ezpz.common.secrets import SecretFinding

# The detectors of entropy and keywords are left out: they take lock files' hashes for secrets.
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
_OWN_PATTERNS = secrets.TOKEN_PATTERNS | {"a private key": r"BEGIN ENCRYPTED PRIVATE\sKEY"}
# Past its first block, a file is searched only for known values, which is as quick as reading it.
_BLOCK_BYTES, _OVERLAP = 16 << 20, 4096
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def find_secret(content: bytes, name: str, known: Sequence[str]) -> SecretFinding | None:
    """Search a file's content for a `known` secret value, an access token or a secret setting."""
    text = _decode(content)
    if finding := secrets.find_known_secret(text, known):
        return finding
    for what, start in _tokens_in(text):
        if not secrets.is_secret_allowed_at(text, start):
            return secrets.secret_finding_at(text, start, what)
    return secrets.find_likely_secret(text, name)


def find_secret_in_file(file: Path, name: str, known: Sequence[str]) -> SecretFinding | None:
    """Find a likely secret in a file of any size, or in what it holds compressed."""
    for inner, content in _compressed_members(file):
        if finding := find_secret(content, inner, known):
            return finding._replace(what=f"{finding.what}, in the compressed {inner}")
    with file.open("rb") as stream:
        block, tail, lines = stream.read(_BLOCK_BYTES), b"", 0
        finding = find_secret(block, name, known)
        while not finding and known and len(block) == _BLOCK_BYTES:
            lines += (tail + block)[:-_OVERLAP].count(b"\n")
            tail, block = block[-_OVERLAP:], stream.read(_BLOCK_BYTES)
            finding = secrets.find_known_secret(_decode(tail + block), known)
    return finding._replace(line=lines + finding.line) if finding else None


def _decode(content: bytes) -> str:
    return content.replace(b"\0", b"").decode(errors="replace")  # UTF-16 then reads like ASCII.


@functools.cache
def _detector(module: str) -> Any:
    plugin = importlib.import_module(f"detect_secrets.plugins.{module}")
    return getattr(plugin, _DETECTORS[module])()


def _tokens_in(text: str) -> Iterator[tuple[str, int]]:
    for what, pattern in _OWN_PATTERNS.items():
        yield from ((what, match.start()) for match in re.finditer(pattern, text))
    for detector in map(_detector, _DETECTORS):
        for pattern in detector.denylist:
            for match in pattern.finditer(text):
                if any(detector.analyze_string(match[0])):  # analyze_line would ask a server.
                    yield f"the shape of: {detector.secret_type}", match.start()


def _compressed_members(file: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the names and contents of what a file holds compressed, up to one block in all."""
    with file.open("rb") as stream:
        head = stream.read(8)
    # What cannot be unpacked is searched as it is. zipfile's error for a password is RuntimeError.
    damage = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
    with contextlib.suppress(*damage):
        for magic, opener in _OPENERS.items():
            if head.startswith(magic):
                with opener(file) as stream:
                    yield file.stem, stream.read(_BLOCK_BYTES)
        if head.startswith(b"PK\3\4"):
            room = _BLOCK_BYTES
            with zipfile.ZipFile(file) as archive:
                for entry in sorted(archive.infolist(), key=lambda entry: entry.file_size):
                    if entry.compress_type != zipfile.ZIP_STORED and room:
                        with archive.open(entry) as member:
                            content = member.read(room)
                        room -= len(content)
                        yield entry.filename, content
