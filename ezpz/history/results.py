"""Makes the data set, plots and report from a journal alone."""

import collections
import contextlib
import importlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import xarray as xr

from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError, missing_extra_error
from ezpz.common.files import atomic_write
from ezpz.common.text import InputError, open_bytes, read_json, read_lines
from ezpz.history import journal_lines
from ezpz.history.curves import MetricCurve, curves_from_dataset
from ezpz.history.dataset import make_datasets, save_dataset
from ezpz.history.markdown import ReportSection, describe_divergence, render_report
from ezpz.log import get_logger
from ezpz.output_paths import claim_unique_name, safe_file_name
from ezpz.utils.formatting import is_counter

# MERGED ezpz.history.artifacts
# Writes a run's data sets, plots and report.

logger = get_logger(__name__)

RUN_INFO = "run_info.json"
RUN_INFO_FORMAT = 1

_DEFAULT_MAX_PLOTS = 100


@dataclass(frozen=True)
class ResultOptions:
    name: str | None = None
    save: bool = True
    plot: bool = True
    report: bool = True
    verbose: bool = False
    title: str | None = None
    xkey: str | None = None
    max_lines: int = 128
    scatter: bool = False
    text_in_report: bool = True
    line_options: Mapping[str, Any] = field(default_factory=dict)
    figure_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class ResultFiles:
    files: dict[str, Path] = field(default_factory=dict)
    images: dict[str, Path] = field(default_factory=dict)


def write_results(
    folder: Path,
    run_id: str,
    datasets: Mapping[str, xr.Dataset],
    info: Mapping[str, Any],
    options: ResultOptions,
) -> ResultFiles:
    written = ResultFiles()
    name = safe_file_name(options.name) if options.name else ""
    report = folder / name / (f"report-{name}.md" if name else "report.md")
    if info:
        text = json.dumps({"format": RUN_INFO_FORMAT, **info}, indent=2)
        _write_text(folder / RUN_INFO, text + "\n")
    taken: set[str] = set()
    stems = {
        group: claim_unique_name(safe_file_name(group or name or "dataset"), taken)
        for group in datasets
    }
    # All the data first: a plot can take long, and the job's time may be nearly over.
    for group, dataset in datasets.items() if options.save else ():
        written.files[stems[group]] = save_dataset(dataset, folder, stems[group])
        logger.info("Saving dataset to: %s", written.files[stems[group]])

    sections = [
        ReportSection(group, curve)
        for group, dataset in datasets.items()
        for curve in curves_from_dataset(dataset, options.xkey)
    ]
    if diverged := describe_divergence(sections):
        logger.warning("Diverged: %s.", diverged)
    if options.report:
        _write_text(report, render_report(run_id, info, sections))
        written.files["report"] = report
        logger.info("Saving history report to %s", report)
    if not options.plot:
        return written

    plotter = _Plotter(folder / "plots" / name, options)
    assets: set[str] = set()
    for index in _worth_plotting(sections):
        group, curve = sections[index].group, sections[index].curve
        subfolder = stems[group] if group else ""
        png, text_plot = plotter.draw(curve, subfolder)
        link = None
        if png and options.report:
            stem = f"{subfolder}_{curve.file_stem}" if subfolder else curve.file_stem
            link = f"assets/{claim_unique_name(stem, assets)}.png"
            (report.parent / "assets").mkdir(parents=True, exist_ok=True)
            shutil.copyfile(png, report.parent / link)
        sections[index] = ReportSection(group, curve, link, text_plot)
        if png:
            written.images[f"plots/{subfolder}/{curve.file_stem}".replace("//", "/")] = png
    if options.report:
        _write_text(report, render_report(run_id, info, sections))
    return written


def _write_text(path: Path, text: str) -> None:
    with atomic_write(path, is_durable=False) as partial:
        partial.write_text(text, encoding="utf-8")


def _worth_plotting(sections: Sequence[ReportSection]) -> list[int]:
    """Return the positions of the first curves of each group, up to the limit."""
    limit = int(read_positive_number(os.environ, "EZPZ_MAX_PLOTS", _DEFAULT_MAX_PLOTS))
    seen: collections.Counter[str] = collections.Counter()
    places = {}
    for index, section in enumerate(sections):
        if section.curve.is_plottable:
            seen[section.group] += 1
            places[index] = seen[section.group]
    if len(places) > limit:
        logger.warning(
            "Only %d of %d metrics are plotted; EZPZ_MAX_PLOTS sets that.", limit, len(places)
        )
    return sorted(places, key=places.__getitem__)[:limit]


class _Plotter:
    def __init__(self, folder: Path, options: ResultOptions) -> None:
        self._folder, self._options = folder, options
        self._figures = _optional("figures")
        self._terminal = _optional("terminal")
        self._text_files: set[str] = set()

    def draw(self, curve: MetricCurve, subfolder: str) -> tuple[Path | None, str | None]:
        try:
            return self._figure(curve, subfolder), self._text(curve, subfolder)
        except (ValueError, ArithmeticError) as error:  # Such as an axis up to 1e308.
            logger.warning("%s could not be plotted: %s", curve.label, error)
            return None, None

    def _figure(self, curve: MetricCurve, subfolder: str) -> Path | None:
        if not self._figures:
            return None
        options, folder = self._options, self._folder / "mplot" / subfolder
        style = (options.title, options.max_lines, options.line_options, options.figure_options)
        return Path(self._figures.save_figure(curve, folder, *style))

    def _text(self, curve: MetricCurve, subfolder: str) -> str | None:
        if not self._terminal or is_counter(curve.label):
            return None
        plots: dict[str, str] = self._terminal.terminal_plots(curve, self._options.scatter)
        (self._folder / "tplot" / subfolder).mkdir(parents=True, exist_ok=True)
        for ending, text in plots.items():
            stem = claim_unique_name(
                str(Path(subfolder, curve.file_stem + ending)), self._text_files
            )
            (self._folder / "tplot" / f"{stem}.txt").write_text(text, encoding="utf-8")
        if self._options.verbose:
            print(plots[""])
        return plots[""] if self._options.text_in_report else None


def _optional(module: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"ezpz.history.{module}")
    except ImportError as error:
        logger.warning("Some plots are left out: %s", missing_extra_error(error, "runtime"))
        return None


# MERGED ezpz.history.rebuild
# Makes the data set, plots and report from a journal alone.

_HEAD_BYTES = 1 << 16


def rebuild_results(source: Path, outdir: Path | None, warmup: float, plot: bool) -> ResultFiles:
    """`source` is a journal, or a folder that has one in it or just below it."""
    journal = find_journal(source)
    table = journal_lines.read_metrics_table(journal)
    if not len(table):
        raise EzpzError(f"{journal} holds no metrics; name the .jsonl file that History wrote")
    info = read_run_info(journal)
    folder = outdir or journal.parent
    folder.mkdir(parents=True, exist_ok=True)
    datasets = make_datasets(table, warmup)
    return write_results(folder, journal.stem, datasets, info, ResultOptions(plot=plot))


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
            if journal_lines.decode_line(line, file):
                return True
            if stream.tell() > _HEAD_BYTES:
                break
    return False
