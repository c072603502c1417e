"""Makes the data set, plots and report from a journal alone."""

import contextlib
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.text import InputError, open_bytes, read_json, read_lines
from ezpz.history import records
from ezpz.history.artifacts import RUN_INFO, Options, Written, write_artifacts
from ezpz.history.dataset import make_datasets

_HEAD_BYTES = 1 << 16


def rebuild(source: Path, outdir: Path | None, warmup: float, plot: bool) -> Written:
    """`source` is a journal, or a folder that has one in it or just below it."""
    journal = find_journal(source)
    table = records.read_table(journal)
    if not len(table):
        raise EzpzError(f"{journal} holds no metrics; name the .jsonl file that History wrote")
    info = read_run_info(journal)
    folder = outdir or journal.parent
    folder.mkdir(parents=True, exist_ok=True)
    datasets = make_datasets(table, warmup)
    return write_artifacts(folder, journal.stem, datasets, info, Options(plot=plot))


def read_run_info(journal: Path) -> dict[str, Any]:
    if not (recorded := journal.with_name(RUN_INFO)).exists():
        return {}
    try:
        info = read_json(recorded)
    except InputError as error:
        raise EzpzError(f"{str(error).rpartition(';')[0]}; delete it") from None
    if not isinstance(info, dict):
        raise EzpzError(f"{recorded} is not as History writes it; delete it")
    return {name: section for name, section in info.items() if type(section) is dict}


def find_journal(source: Path) -> Path:
    if source.is_file():
        return source
    if not source.is_dir():
        raise EzpzError(f"{source} does not exist; name a run's output directory")
    for depth in range(4):
        files = sorted(filter(Path.is_file, source.glob("*/" * depth + "*.jsonl")))
        journals = list(filter(_is_journal, files))
        if len(journals) == 1:
            return journals[0]
        if journals:
            names = ", ".join(map(str, journals[-5:]))
            raise EzpzError(f"{source} has the metrics of {len(journals)} runs; name one: {names}")
    raise EzpzError(
        f"{source} has no metrics; unless History was given a place, they are in outputs/history"
    )


def _is_journal(file: Path) -> bool:
    """A data set in the same folder may be over any limit, and is simply not the journal."""
    with contextlib.suppress(InputError), open_bytes(file) as stream:
        for line in read_lines(stream, file):
            if records.decode(line, file):
                return True
            if stream.tell() > _HEAD_BYTES:
                break
    return False
