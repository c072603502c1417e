"""Searches what is about to be published, also for the shapes of tokens and keys."""

import functools
import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.secrecy import Finding, find_known, find_named, finding_at, is_allowed_at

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
_SHAPES_THAT_IT_LACKS = {
    "a Hugging Face token": r"hf_(?=[a-z]*[A-Z\d])[A-Za-z\d]{30,}",
    "a W&B key": r"wandb_v1_\w{30,}|wandb login\b.{1,20}\b[0-9a-f]{40}\b",
    "a GitHub token": r"github_pat_\w{40,}",
    "an API key": r"sk-(ant|proj)-[\w-]{30,}|AIzaSy[\w-]{33}",
    "a private key": r"BEGIN ENCRYPTED PRIVATE\sKEY",
}
LARGEST_READ = 16 << 20
"""Beyond this, a file is searched only for known values, which is as quick as reading it."""
_OVERLAP = 4096


@functools.cache
def _detectors() -> list[Any]:
    modules = {
        name: importlib.import_module(f"detect_secrets.plugins.{name}") for name in _DETECTORS
    }
    return [getattr(modules[module], name)() for module, name in _DETECTORS.items()]


def _find_shape(text: str) -> Finding | None:
    for what, shape in _SHAPES_THAT_IT_LACKS.items():
        for found in re.finditer(shape, text):
            if not is_allowed_at(text, found.start()):
                return finding_at(text, found.start(), what)
    for detector in _detectors():
        for found in (found for shape in detector.denylist for found in shape.finditer(text)):
            # Unlike its analyze_line, this never asks the token's server.
            if any(detector.analyze_string(found[0])) and not is_allowed_at(text, found.start()):
                return finding_at(text, found.start(), f"the shape of: {detector.secret_type}")
    return None


def _text_of(content: bytes) -> str:
    """Without its zeros, UTF-16 reads like the rest."""
    return content.replace(b"\0", b"").decode(errors="replace")


def scan(content: bytes, name: str, known: Sequence[str]) -> Finding | None:
    text = _text_of(content)
    return find_known(text, known) or _find_shape(text) or find_named(text, name)


def scan_file(file: Path, name: str, known: Sequence[str]) -> Finding | None:
    with file.open("rb") as stream:
        finding, lines, tail = scan(block := stream.read(LARGEST_READ), name, known), 0, b""
        while not finding and known and len(block) == LARGEST_READ:
            lines += (tail + block)[:-_OVERLAP].count(b"\n")
            tail, block = block[-_OVERLAP:], stream.read(LARGEST_READ)
            finding = find_known(_text_of(tail + block), known)
    return finding and finding._replace(line=lines + finding.line)
