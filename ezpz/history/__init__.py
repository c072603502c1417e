"""Records a training's metrics on the ranks, and makes a data set, plots and a report of them.

`recorder` has `History`. An update gains `rank_statistics` (which also find `slow_ranks`), and goes
into a `table` in memory and a `journal` on disk. A resume continues the journal with the help of
`journal_lines`, `journal_index` and `superseded`. At the end `results` writes the `dataset`,
`run_info`, and its `curves` as `figures`, `text_plots` and `markdown`; `comparison` does so for
several runs.
"""

from ezpz.history.recorder import History, log_metrics
from ezpz.utils.timing import StopWatch

__all__ = ["History", "StopWatch", "log_metrics"]
