"""In the ranks: sends metrics to W&B, MLflow, CSV files or the user's backend, several at once."""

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
