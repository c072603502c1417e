"""Sends metrics from rank 0 to W&B, MLflow, CSV files or a backend of the user's.

`backend` has the base class of the `*_backend` modules. `dispatch` has `Tracker`, which passes each
call to all its backends, and `setup` makes one from their names.
"""

from ezpz.tracker.backend import TrackerBackend
from ezpz.tracker.csv_backend import CSVBackend
from ezpz.tracker.dispatch import NullTracker, Tracker
from ezpz.tracker.mlflow_backend import MLflowBackend
from ezpz.tracker.setup import register_backend, setup_tracker
from ezpz.tracker.wandb_backend import WandbBackend

__all__ = [
    "CSVBackend",
    "MLflowBackend",
    "NullTracker",
    "Tracker",
    "TrackerBackend",
    "WandbBackend",
    "register_backend",
    "setup_tracker",
]
