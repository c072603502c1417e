"""`ezpz doctor`, which finds what would stop a job here and says how to mend it.

`machine_checks` looks at this machine and starts nothing. `launch_checks` launches `probe`, in an
image or on every node. Both yield `DoctorCheck`s, which the CLI prints.
"""

from typing import NamedTuple

from ezpz.common.errors import EzpzError


class DoctorCheck(NamedTuple):
    """One line of `ezpz doctor`'s report. `status` is "ok", "warning" or "error"."""

    name: str
    status: str
    message: str
    remedy: str | None = None

    @classmethod
    def from_error(cls, name: str, error: EzpzError | str, status: str = "error") -> "DoctorCheck":
        """Make a check from an error's text, which is its cause, a semicolon and its remedy."""
        cause, semicolon, remedy = str(error).rpartition("; ")
        if not semicolon:
            cause, remedy = remedy, "see above"
        return cls(name, status, cause, remedy)
