"""On the head node: what a paper's reader needs to run a job again, its record, code and image."""

from typing import Any

# MERGED from ezpz.provenance.record

Record = dict[str, Any]
