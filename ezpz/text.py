"""Reads the text files that users give to ezpz."""

import json
import tomllib
from pathlib import Path
from typing import Any

from ezpz.errors import EzpzError

_MOST_BYTES = 32 << 20


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise EzpzError(f"{file.name} is over 32 MiB, the limit; name a list of packages")
        # PowerShell's `pip freeze >` writes UTF-16.
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise EzpzError(f"cannot read {file.name}: {error.strerror}; check its path") from None
    except UnicodeDecodeError:
        raise EzpzError(f"{file.name} is not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise EzpzError(f"{file.name} is not TOML: {error}; correct it") from None


def dig(table: Any, *keys: str) -> Any:
    """Return a nested value, or None."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def line_of(file: Path, text: str) -> str:
    """Name the place of a value in a file whose parser keeps no positions."""
    numbers = (n for n, line in enumerate(read_text(file).splitlines(), 1) if text in line)
    number = next(numbers, None)
    return f"{file.name}, line {number}" if number else file.name
