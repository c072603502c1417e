"""Reads and writes text files: plain, TOML, JSON, YAML, and the lines of a stream.

All of users' files are read here, so a byte order mark or Windows line ends are handled alike.
Every read has a limit of size. A small file can still take minutes or gigabytes to parse, so the
number of its values and their nesting have limits too. docs/reference/configuration.md lists them.
"""

import codecs
import contextlib
import io
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, AnyStr

from ezpz.common.errors import EzpzError

MIB = 1 << 20
SETTINGS_LIMIT = MIB
"""For what people write by hand, such as a site file."""
SCRIPT_LIMIT = 4 * MIB
"""For job scripts. Slurm's own default."""
TEXT_LIMIT = 16 * MIB
"""For what tools write, such as a lock."""
JSON_LIMIT = 32 * MIB
"""For a JSON file, and for one line of a stream."""

LENIENT_ERRORS = "ezpz-lenient"
"""An error handler for encoding, which keeps a path's raw bytes and escapes all else that fails."""

MAX_DEPTH = 100
MAX_JSON_VALUES, MAX_TOML_VALUES, MAX_YAML_VALUES = 2_000_000, 1_000_000, 50_000

_RIGHT_FILE = "check that it is the right file"
_STRING = r'"(?:[^"\\]++|\\.)*+"'
# All up to the next bracket, comma or colon that is in no string.
_JSON_VALUE = rf'(?:[^"\[{{,:]++|{_STRING})*+[\[{{,:]'
_JSON_MARK = rf'(?s)(?:[^"\[\]{{}},]++|{_STRING})*+[\[\]{{}},]'
# A string need not be closed, so that no text is searched twice.
_TOML_TOKEN = (
    r'(?s)"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+|(?P<mark>[\[\]{}.,=])"
)


class InputError(EzpzError, ValueError):
    """The error for a file that cannot be read, or is not in its format."""


class LimitError(InputError):
    """The error for a file that is too large, has too many values or nests too deep."""


def read_bytes(file: Path, limit: int = TEXT_LIMIT) -> bytes:
    """Return a file's bytes. Raise `LimitError` if it is too large, or `OSError` if unreadable."""
    with open_bytes(file) as stream:
        # Devices and pipes have no size, so what was read is measured too.
        if os.fstat(stream.fileno()).st_size <= limit:
            data = stream.read(limit + 1)
            if len(data) <= limit:
                return data
    raise too_large_error(display_path(file), limit)


def open_bytes(file: Path | str) -> io.BufferedReader:
    """Open a file for reading. A named pipe with no writer is refused, where `open` would hang."""
    stream = open(file, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK))  # noqa: SIM115
    os.set_blocking(stream.fileno(), True)
    if stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode) and not stream.peek(1):
        stream.close()
        name = display_path(Path(file))
        raise InputError(f"{name} is a pipe that nothing writes to; name a file")
    return stream


@contextlib.contextmanager
def open_text(file: Path) -> Iterator[IO[str]]:
    """Open a text file that may be too long to hold in memory. A `.gz` file is unpacked."""
    with _explaining(file), open_bytes(file) as raw:
        stream: Any = raw
        if file.suffix.lower() == ".gz":
            import gzip

            stream = gzip.GzipFile(fileobj=raw)
        with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4])) as text:
            yield text


def read_text(file: Path, limit: int = TEXT_LIMIT, errors: str = "strict") -> str:
    """Return a file's text, with `\\n` for every kind of line end."""
    with _explaining(file):
        text = decode_utf8_or_utf16(read_bytes(file, limit), errors)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_utf8_or_utf16(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, with or without a byte order mark, or the UTF-16 that PowerShell writes."""
    return data.decode(json.detect_encoding(data), errors)


def read_lines(stream: IO[AnyStr], name: object, limit: int = JSON_LIMIT) -> Iterator[AnyStr]:
    """Yield a stream's lines with their line ends, and raise at one that is longer than `limit`."""
    while line := stream.readline(limit + 1):
        if len(line) > limit:
            raise too_large_error(f"a line of {name}", limit)
        yield line


def read_json(file: Path, limit: int = JSON_LIMIT) -> Any:
    """Return the value in a JSON file."""
    with _explaining(file):
        return parse_json(decode_utf8_or_utf16(read_bytes(file, limit)), display_path(file))


def parse_json(data: str | bytes, name: object) -> Any:
    """Parse JSON, refusing too many values or too deep a nesting. `name` is for error messages."""
    try:
        text = data if isinstance(data, str) else decode_utf8_or_utf16(data, "surrogatepass")
        if len(text) > MAX_JSON_VALUES and _has_too_many_values(text):
            raise _too_many(name, MAX_JSON_VALUES)
        value = json.loads(text)
    except LimitError:
        raise
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise InputError(f"{name} is not JSON: {error}; correct it") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        _check_depth(value, name)
    return value


def read_json_list(stream: IO[str], name: object) -> Iterator[Any]:
    """Stream the items of a JSON list of any length, refusing an item that is too large or deep."""
    next_mark = re.compile(_JSON_MARK).match
    text, start, end, depth, marks, number = "", 0, 0, 0, 0, 1
    while True:
        if not (found := next_mark(text, end)):
            if len(text) - start > JSON_LIMIT:
                raise too_large_error(f"item {number} of {name}", JSON_LIMIT)
            if not (more := stream.read(min(8 * MIB, max(MIB, len(text) - start)))):
                raise InputError(f"{name} ends inside its list; get the whole file")
            text, start, end = text[start:] + more, 0, end - start
            continue
        end, mark, outer = found.end(), text[found.end() - 1], depth
        depth += (mark in "[{") - (mark in "]}")
        if depth > MAX_DEPTH:
            raise _too_deep(name)
        if (marks := marks + 1) > MAX_JSON_VALUES:
            raise _too_many(f"item {number} of {name}", MAX_JSON_VALUES)
        if not outer:
            start = end
        elif not depth or (depth == 1 and mark == ","):
            item = text[start : end - 1]
            if depth or number > 1 or item.strip():
                yield parse_json(item, f"item {number} of {name}")
            start, marks, number = end, 0, number + 1
        if not depth:
            break
    if mark != "]" or (text[end:] + stream.read(MIB)).strip():
        raise InputError(f"{name} is not one JSON list; correct what follows item {number - 1}")


def _has_too_many_values(text: str) -> bool:
    if sum(map(text.count, "[{,:")) <= MAX_JSON_VALUES:
        return False
    return bool(re.match(f"(?s)(?:{_JSON_VALUE}){{{MAX_JSON_VALUES + 1}}}+", text))


def _check_depth(value: Any, name: object) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        contents = (outer.values() if type(outer) is dict else outer for outer in level)
        level = [item for items in contents for item in items if type(item) in (dict, list)]
    if level:
        raise _too_deep(name)


def read_toml(file: Path, limit: int = TEXT_LIMIT) -> dict[str, Any]:
    """Return the table in a TOML file."""
    return parse_toml(read_text(file, limit), display_path(file))


def parse_toml(text: str, name: object) -> dict[str, Any]:
    """Parse TOML, refusing too many values or too deep a nesting. `name` is for error messages."""
    import tomllib

    _check_toml(text, name)
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise InputError(f"{name} is not TOML: {error}; correct it") from None
    _check_depth(table, name)
    return table


def _check_toml(text: str, name: object) -> None:
    """Refuse what would stall tomllib, whose time and memory are quadratic in a key's dots."""
    values = text.count("\n") + text.count("\\")
    depth = dots = table_dots = 0
    for token in re.finditer(_TOML_TOKEN, text) if values <= MAX_TOML_VALUES else ():
        mark = token["mark"]
        values += 8 if mark == "." else 1  # Each part of a key costs tomllib a kilobyte.
        if mark == "]":
            table_dots = max(table_dots, dots)
        elif mark == "=" and not depth:
            values += table_dots  # It walks down to the table for every key.
        if mark:
            dots = dots + 1 if mark == "." else 0
            depth += (mark in "[{") - (mark in "]}")
        if max(depth, dots) > MAX_DEPTH:
            raise _too_deep(name)
        if values > MAX_TOML_VALUES:
            break
    if values > MAX_TOML_VALUES:
        raise _too_many(name, MAX_TOML_VALUES)


def read_yaml(file: Path, limit: int = SETTINGS_LIMIT) -> Any:
    """Return the values of a YAML file. `1e-4` is a number, as in YAML 1.2."""
    import yaml

    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    number = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$")
    loader.add_implicit_resolver("tag:yaml.org,2002:float", number, list("-+0123456789"))
    with _checked_yaml(file, limit) as text:
        return yaml.load(text, loader)


def read_yaml_nodes(file: Path, limit: int = SETTINGS_LIMIT) -> Any:
    """Return a YAML file as PyYAML's nodes, which have line numbers and keep `3.10` as text."""
    import yaml

    with _checked_yaml(file, limit) as text:
        return yaml.compose(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))


@contextlib.contextmanager
def _checked_yaml(file: Path, limit: int) -> Iterator[str]:
    import yaml

    text, name = read_text(file, limit), display_path(file)
    try:
        _check_yaml(text, name)
        yield text
    except LimitError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            place = f"{name}, line {error.problem_mark.line + 1}"
            raise InputError(f"{place}: {error.problem}; correct the YAML") from None
        cause = " ".join(str(error).split())
        raise InputError(f"{name} is not YAML ({cause}); correct it") from None


def _check_yaml(text: str, name: str) -> None:
    """Count values and nesting as if every alias were written out."""
    import yaml

    values = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # The values and the depth of each.
    unclosed: list[list[Any]] = []  # Each has its anchor, the values before it, and its depth.
    for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append([event.anchor, values, 0])
            anchors[event.anchor] = (0, MAX_DEPTH + 1)  # What holds itself has no end.
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, inner = unclosed.pop()
            depth = inner + 1
            anchors[anchor] = (values - before, depth)
        elif isinstance(event, yaml.AliasEvent):
            count, depth = anchors.get(event.anchor, (1, 0))
            values += count
        elif isinstance(event, yaml.ScalarEvent):
            # `1:2:3` is a number in base 60, which takes quadratic time. Long text counts by size.
            count = 1 + event.value.count(":") + len(event.value) // 1024
            anchors[event.anchor] = (count, 0)
            values += count
        if unclosed:
            unclosed[-1][2] = max(unclosed[-1][2], depth)
        if len(unclosed) + depth > MAX_DEPTH:
            raise _too_deep(name)
        if values > MAX_YAML_VALUES:
            raise _too_many(name, MAX_YAML_VALUES)


def write_text(file: Path, text: str) -> None:
    """Write a text file as UTF-8, whatever the locale. A path in the text keeps its bytes."""
    file.write_text(text, encoding="utf-8", errors=LENIENT_ERRORS)


def _keep_or_escape(error: Any) -> tuple[str | bytes, int]:
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)


codecs.register_error(LENIENT_ERRORS, _keep_or_escape)


def display_path(file: Path) -> str:
    """Return a file's name for a message: its path, from the working directory if it is there."""
    with contextlib.suppress(OSError, ValueError):
        return str(file.relative_to(Path.cwd()))
    return str(file)


@contextlib.contextmanager
def _explaining(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"cannot read {display_path(file)}: {cause}; check its path") from None
    except UnicodeError:
        raise InputError(f"{display_path(file)} is not UTF-8 text; save it as UTF-8") from None


def too_large_error(name: object, limit: int) -> LimitError:
    """Return the error for an input that is over `limit` bytes."""
    size = f"{limit // MIB} MiB" if limit >= MIB else f"{limit:,} bytes"
    return LimitError(f"{name} is over {size}, the limit; {_RIGHT_FILE}")


def _too_many(name: object, limit: int) -> LimitError:
    return LimitError(f"{name} has over {limit:,} values, the limit; {_RIGHT_FILE}")


def _too_deep(name: object) -> LimitError:
    return LimitError(f"{name} is nested over {MAX_DEPTH} deep, the limit; flatten it")


def read_format_number(stored: Any, default: int | None = None) -> int | None:
    """Return the `format` number of a stored JSON object, even if it became `"1"` or `1.0`."""
    number = stored.get("format", default) if isinstance(stored, dict) else None
    if type(number) is int:
        return number
    is_whole = isinstance(number, str | float) and re.fullmatch(r"[0-9]{1,9}(\.0)?", str(number))
    return int(float(str(number))) if is_whole else None


def get_nested(table: Any, *keys: str) -> Any:
    """Return `table[key][key]...`, or None if any level is missing."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def locate_in_file(file: Path, text: str) -> str:
    """Return `FILE, line N` for the first line that holds `text`, to use in an error message."""
    numbers = (n for n, line in enumerate(read_text(file).splitlines(), 1) if text in line)
    number = next(numbers, None)
    return f"{file.name}, line {number}" if number else file.name
