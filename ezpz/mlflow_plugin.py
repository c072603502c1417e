"""An MLflow plugin that sends `AMSC_API_KEY` to the tracking server.

MLflow imports it through an entry point in any program, so it imports nothing else of ezpz.
"""

import os


class ApiKeyHeaderProvider:
    """Adds the header `X-Api-Key` to MLflow's requests, once ezpz's MLflow tracker is in use."""

    is_enabled = False

    def in_context(self) -> bool:
        """Return whether to send the API key: only under ezpz, and without an MLflow token."""
        return self.is_enabled and not os.environ.get("MLFLOW_TRACKING_TOKEN")

    def request_headers(self) -> dict[str, str]:
        """Return MLflow's `X-Api-Key` HTTP header with `AMSC_API_KEY`, or {} if that is unset."""
        key = os.environ.get("AMSC_API_KEY") or os.environ.get("AM_SC_API_KEY")
        return {"X-Api-Key": key} if key else {}
