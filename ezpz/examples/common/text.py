"""Documents, from the bundled text, a local file, or a Hugging Face data set."""

import argparse
import csv
import gzip
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ezpz.errors import EzpzError
from ezpz.examples.common.extras import require
from ezpz.examples.common.flags import Parser

OPTICKS = Path(__file__).parents[1] / "data" / "opticks.txt.gz"

_FILE_ENDINGS = (".txt", ".jsonl", ".json", ".csv", ".gz")


def add_text_flags(parser: Parser, *other_names: str) -> None:
    help = "a text, .jsonl, .json or .csv file, or a Hugging Face data set; default: bundled text"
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
    if Path(source).is_file() or source.lower().endswith(_FILE_ENDINGS) or _is_absent_path(source):
        if config:
            raise EzpzError(f"{source} is a file, so it has no subset {config}; leave that out")
        rows = _file_rows(Path(source), has_column=bool(column))
    else:
        rows = _hub_rows(source, config, streaming)
    for row in rows:
        text = row.get(column or "text") if isinstance(row, Mapping) else row
        if not isinstance(text, str):
            others = f", only {', '.join(map(str, row))}" if isinstance(row, Mapping) else ""
            raise EzpzError(
                f"a row of {source} has no text in {column or 'text'!r}{others}; "
                "name the column with --text-column"
            )
        if text := text.strip():
            yield text


def _is_absent_path(source: str) -> bool:
    return source.startswith(("/", ".")) and not Path(source).exists()


def _file_rows(file: Path, has_column: bool) -> Iterator[Any]:
    kind = Path(file.name.lower().removesuffix(".gz")).suffix
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as lines:
            if kind == ".csv":
                csv.field_size_limit(1 << 30)
                rows = (row for row in csv.reader(lines) if any(map(str.strip, row)))
                columns = [name.strip() for name in next(rows, [])]
                yield from (dict(zip(columns, row, strict=False)) for row in rows)
            elif kind in (".json", ".jsonl"):
                is_one_list = lines.read(1024).lstrip().startswith("[")
                lines.seek(0)
                yield from (
                    json.load(lines) if is_one_list else map(json.loads, filter(str.strip, lines))
                )
            elif has_column:
                raise EzpzError(f"{file} is plain text, with no columns; leave out --text-column")
            else:
                yield from lines
    except (OSError, EOFError, ValueError, csv.Error) as error:
        raise EzpzError(f"cannot read {file} ({error}); check its path and format") from None


def _hub_rows(name: str, config: str | None, streaming: bool) -> Any:
    require("hf", "datasets")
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
