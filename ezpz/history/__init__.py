"""In the ranks: statistics of metrics, a live journal, and a data set, plots and report."""

from ezpz.history.recorder import History, log_metrics
from ezpz.utils.timing import StopWatch

__all__ = ["History", "StopWatch", "log_metrics"]
