"""The version of ezpz."""

__version__ = "0.1.0"
