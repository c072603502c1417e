"""Sends metrics from rank 0 to W&B, MLflow, CSV files or a backend of the user's.

`backend` has the base class of the `*_backend` modules. `dispatch` has `Tracker`, which passes each
call to all its backends, and `setup` makes one from their names.
"""

from ezpz.tracker.backend import TrackerBackend as TrackerBackend
from ezpz.tracker.csv_backend import CSVBackend as CSVBackend
from ezpz.tracker.dispatch import NullTracker as NullTracker, Tracker as Tracker
from ezpz.tracker.mlflow_backend import MLflowBackend as MLflowBackend
from ezpz.tracker.setup import register_backend as register_backend, setup_tracker as setup_tracker
from ezpz.tracker.wandb_backend import WandbBackend as WandbBackend
