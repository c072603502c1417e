"""Writes a run's data sets, plots and report, for `History.finalize` and `ezpz report`."""

import collections
import contextlib
import importlib
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import xarray as xr

from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError, missing_extra_error
from ezpz.common.files import atomic_write
from ezpz.common.output import print_result
from ezpz.common.text import InputError, open_bytes, read_lines
from ezpz.history import journal_lines
from ezpz.history.curves import MetricCurve, make_metric_curves
from ezpz.history.dataset import datasets_by_group, save_dataset
from ezpz.history.markdown import describe_divergence, render_report
from ezpz.history.run_info import read_run_info, write_run_info
from ezpz.log import get_logger
from ezpz.output_paths import deduplicate_name, safe_file_name
from ezpz.utils.formatting import is_step_counter

logger = get_logger(__name__)

_DEFAULT_MAX_PLOTS = 100
_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class RunReportOptions:
    """Which of a run's metrics data set, plots and report to write, and how the plots look."""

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
class RunReportFiles:
    """The paths of a run's report, data sets and plots, by their upload names in W&B or MLflow."""

    files: dict[str, Path] = field(default_factory=dict)
    images: dict[str, Path] = field(default_factory=dict)


def write_report_and_plots(
    folder: Path,
    run_id: str,
    datasets: Mapping[str, xr.Dataset],
    info: Mapping[str, Any],
    options: RunReportOptions,
) -> RunReportFiles:
    """Write a run's metric data sets, report and plots, in that order, as the job may soon end."""
    written = RunReportFiles()
    name = safe_file_name(options.name) if options.name else ""
    report = folder / name / (f"report-{name}.md" if name else "report.md")
    if info:
        write_run_info(folder, info)
    taken: set[str] = set()
    stems = {}
    for group, dataset in datasets.items():
        stem = stems[group] = deduplicate_name(safe_file_name(group or name or "dataset"), taken)
        if options.save:
            written.files[stem] = save_dataset(dataset, folder, stem)
            logger.info("Saving dataset to: %s", written.files[stem])
    curves = make_metric_curves(datasets, options.xkey)
    if diverged := describe_divergence(curves):
        logger.warning("Diverged: %s.", diverged)
    if options.report:
        _write_text(report, render_report(run_id, info, curves))
        written.files["report"] = report
        logger.info("Saving history report to %s", report)
    if not options.plot:
        return written

    plotter = _Plotter(folder / "plots" / name, options)
    assets: set[str] = set()
    for curve in _curves_to_plot(curves):
        subfolder, stem = stems[curve.group] if curve.group else "", curve.file_stem
        png, curve.text_plot = plotter.draw(curve, subfolder)
        if png:
            written.images[str(Path("plots", subfolder, stem))] = png
        if png and options.report:
            asset = deduplicate_name(f"{subfolder}_{stem}" if subfolder else stem, assets)
            curve.image = f"assets/{asset}.png"
            (report.parent / "assets").mkdir(parents=True, exist_ok=True)
            shutil.copyfile(png, report.parent / curve.image)
    if options.report:
        _write_text(report, render_report(run_id, info, curves))
    return written


def _write_text(path: Path, text: str) -> None:
    with atomic_write(path, is_durable=False) as partial:
        partial.write_text(text, encoding="utf-8")


def _curves_to_plot(curves: Sequence[MetricCurve]) -> list[MetricCurve]:
    """Return the first curves of each group, in turns, up to the limit on plots."""
    limit = int(read_positive_number(os.environ, "EZPZ_MAX_PLOTS", _DEFAULT_MAX_PLOTS))
    plottable = [curve for curve in curves if curve.is_plottable]
    if len(plottable) > limit:
        logger.warning(
            "Only %d of %d metrics are plotted; EZPZ_MAX_PLOTS sets that.", limit, len(plottable)
        )
    turns: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return sorted(plottable, key=lambda curve: next(turns[curve.group]))[:limit]


class _Plotter:
    def __init__(self, folder: Path, options: RunReportOptions) -> None:
        self._folder, self._options = folder, options
        self._figures = _import_plotting("figures")
        self._text_plots = _import_plotting("text_plots")
        self._text_files: set[str] = set()

    def draw(self, curve: MetricCurve, subfolder: str) -> tuple[Path | None, str | None]:
        options, folder = self._options, self._folder / "mplot" / subfolder
        style = (options.title, options.max_lines, options.line_options, options.figure_options)
        try:
            png = self._figures.save_metric_plot(curve, folder, *style) if self._figures else None
            return png, self._text(curve, subfolder)
        except (ValueError, ArithmeticError) as error:  # Such as an axis up to 1e308.
            logger.warning("%s could not be plotted: %s", curve.label, error)
            return None, None

    def _text(self, curve: MetricCurve, subfolder: str) -> str | None:
        if not self._text_plots or is_step_counter(curve.label):
            return None
        plots: dict[str, str] = self._text_plots.render_text_plots(curve, self._options.scatter)
        folder = self._folder / "tplot" / subfolder
        folder.mkdir(parents=True, exist_ok=True)
        for ending, text in plots.items():
            stem = deduplicate_name(str(folder / f"{curve.file_stem}{ending}"), self._text_files)
            Path(f"{stem}.txt").write_text(text, encoding="utf-8")
        if self._options.verbose:
            print_result(plots[""])
        return plots[""] if self._options.text_in_report else None


def _import_plotting(module: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"ezpz.history.{module}")
    except ImportError as error:
        logger.warning("Some plots are left out: %s", missing_extra_error(error, "runtime"))
        return None


def rebuild_report(source: Path, outdir: Path | None, warmup: float, plot: bool) -> RunReportFiles:
    """Write a run's data set, plots and report from its metrics file, or the folder with it."""
    journal = find_metrics_file(source)
    datasets = datasets_by_group(journal_lines.read_metrics_table(journal), warmup)
    info, folder = read_run_info(journal), outdir or journal.parent
    folder.mkdir(parents=True, exist_ok=True)
    return write_report_and_plots(folder, journal.stem, datasets, info, RunReportOptions(plot=plot))


def find_metrics_file(source: Path) -> Path:
    """Return `source` if it is a file, or else the one metrics file in or just below it."""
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
    """Return whether a file begins with metrics. A data set beside it may be over any limit."""
    with contextlib.suppress(InputError), open_bytes(file) as stream:
        for line in read_lines(stream, file):
            if journal_lines.decode_metrics_line(line, file):
                return True
            if stream.tell() > _HEAD_BYTES:
                break
    return False
