"""Small PyTorch models, which the examples and the tests train."""

from ezpz.models import minimal
from ezpz.utils.debugging import model_summary as summarize_model

__all__ = ["minimal", "summarize_model"]
