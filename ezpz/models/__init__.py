"""In the ranks: small models for tests and examples."""

from ezpz.models import minimal

__all__ = ["minimal"]
