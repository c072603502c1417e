"""Documents, from the bundled text, a local file, or a Hugging Face data set."""

import argparse
import collections
import csv
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from ezpz.common.errors import EzpzError
from ezpz.common.text import MIB, TEXT_LIMIT, open_text, parse_json, read_json_list, read_lines
from ezpz.examples.common.flags import ExampleParser
from ezpz.examples.common.pretrained import require_packages

OPTICKS = Path(__file__).parents[1] / "data" / "opticks.txt.gz"

_LONGEST_PLAIN_LINE = 128 * MIB  # The corpus text8 is one line of 100 MB.
_TABLE_ENDINGS = (".csv", ".tsv", ".tab")
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson", ".jsonlines")
_NO_TEXT = re.compile("[\0\ud800-\udfff]")
_FILE_ENDINGS = (".txt", ".gz", *_TABLE_ENDINGS, *_JSON_ENDINGS)


def add_text_flags(parser: ExampleParser, *other_names: str) -> None:
    help = "a text, JSON, CSV or TSV file, or a Hugging Face data set; default: bundled text"
    parser.add("--dataset", *other_names, help=help)
    parser.add("--dataset-config", help="a Hugging Face data set's subset")
    parser.add("--text-column", help="default: text")


def documents_from_flags(args: argparse.Namespace, default: Path = OPTICKS) -> Iterator[str]:
    return read_documents(args.dataset or str(default), args.dataset_config, args.text_column)


def read_documents(
    source: str, config: str | None, column: str | None, streaming: bool = False
) -> Iterator[str]:
    """In a plain text file, each line is a document."""
    rows: Iterable[str | Mapping[str, Any]]
    is_file = Path(source).is_file() or source.lower().endswith(_FILE_ENDINGS)
    if is_file or _is_absent_path(source):
        if config:
            raise EzpzError(f"{source} is a file, so it has no subset {config}; leave that out")
        rows = _file_rows(Path(source), column)
    else:
        rows = _hub_rows(source, config, streaming)
    for number, row in enumerate(rows, start=1):
        text = row.get(column or "text") if isinstance(row, Mapping) else row
        if text is None and isinstance(row, Mapping) and (column or "text") in row:
            continue  # An empty cell, as pandas writes it.
        if not isinstance(text, str):
            others = f", only {', '.join(map(str, row))}" if isinstance(row, Mapping) else ""
            raise EzpzError(
                f"row {number} of {source} has no text in {column or 'text'!r}{others}; "
                "name the column with --text-column"
            )
        if is_file and _NO_TEXT.search(text):
            raise EzpzError(f"{source} has binary data or half a character; save it as UTF-8 text")
        if text := text.strip():
            yield text


def _is_absent_path(source: str) -> bool:
    return source.startswith(("/", ".")) and not Path(source).exists()


def _file_rows(file: Path, column: str | None) -> Iterator[Any]:
    kind = Path(file.name.lower().removesuffix(".gz")).suffix
    try:
        with open_text(file) as stream:
            if kind in _TABLE_ENDINGS:
                yield from _table_rows(stream, column or "text", is_tsv=kind != ".csv")
            elif kind in _JSON_ENDINGS:
                yield from _json_rows(stream)
            elif column:
                raise EzpzError(f"{file} is plain text, with no columns; leave out --text-column")
            else:
                yield from read_lines(stream, file, _LONGEST_PLAIN_LINE)
    except (EOFError, zlib.error, csv.Error) as error:
        raise EzpzError(f"cannot read {file} ({error}); check its path and format") from None


def _json_rows(stream: IO[str]) -> Iterator[Any]:
    is_one_list = stream.read(1024).lstrip().startswith("[")
    stream.seek(0)
    if is_one_list:
        yield from read_json_list(stream, stream.name)
        return
    for number, line in enumerate(read_lines(stream, stream.name), start=1):
        if line.strip():
            yield parse_json(line, f"line {number} of {stream.name}")


def _lines(table: IO[str]) -> Iterator[str]:
    table.seek(0)
    return read_lines(table, table.name, TEXT_LIMIT)


def _table_rows(lines: IO[str], column: str, is_tsv: bool) -> Iterator[dict[str, str]]:
    """Every row must fit the header, since a stray delimiter or quote would cut or join texts."""
    csv.field_size_limit(TEXT_LIMIT)
    delimiter = _delimiter(lines, column, "\t,;" if is_tsv else ",;\t")
    # Spreadsheets and pandas quote a TSV's cells. Other tools write quotes as plain letters.
    is_quoted = not (is_tsv and delimiter == "\t") or _is_well_quoted(lines)
    reader = csv.reader(
        _lines(lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    header: list[str] = []
    line = 1
    try:
        for row in reader:
            first_line, line = line, reader.line_num + 1
            if not any(map(str.strip, row)):
                continue
            if not header:
                header = _header(row, column)
                if header.count(column) != 1:
                    raise EzpzError(
                        f"the header of {lines.name} needs one column {column!r}, and has "
                        f"{', '.join(header)[:200]}; name the column with --text-column"
                    )
            elif len(row) == len(header):
                yield dict(zip(header, row, strict=True))
            else:
                raise EzpzError(
                    f"line {first_line} of {lines.name} has {len(row)} cells, but the header has "
                    f'{len(header)}; put a text with {delimiter!r} or a line break in "quotes"'
                )
    except csv.Error as error:
        raise EzpzError(
            f"the row at line {line} of {lines.name} has a quote that does not close at the end "
            f'of a cell ({error}); put the text in "quotes", and double the quotes in it'
        ) from None


def _header(row: list[str], column: str) -> list[str]:
    """Return the columns' names. `Text` stands for `text` if nothing is named exactly that."""
    names = [name.strip() for name in row]
    if column in names:
        return names
    return [column if name.casefold() == column.casefold() else name for name in names]


def _delimiter(lines: IO[str], column: str, candidates: str) -> str:
    """Return the one that finds the column in the header. Some locales' Excel writes `;`."""
    header = next(filter(lambda line: line.strip(candidates + " \n"), _lines(lines)), "")
    for candidate in candidates:
        names = next(csv.reader([header], delimiter=candidate, skipinitialspace=True), [])
        if column in _header(names, column):
            return candidate
    return candidates[0]


def _is_well_quoted(lines: IO[str]) -> bool:
    rows = csv.reader(_lines(lines), delimiter="\t", skipinitialspace=True, strict=True)
    try:
        collections.deque(rows, 0)
    except csv.Error:
        return False
    return True


def _hub_rows(name: str, config: str | None, streaming: bool) -> Any:
    require_packages("hf", "datasets")
    import datasets

    if name == "wikitext":
        name, config = "Salesforce/wikitext", config or "wikitext-2-raw-v1"
    try:
        return datasets.load_dataset(name, config, split="train", streaming=streaming)
    except (OSError, ValueError) as error:
        raise EzpzError(
            f"cannot load the data set {name} ({error}); on an offline node, download it "
            "beforehand, or name a local file"
        ) from None
