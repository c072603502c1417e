"""On the head node: `ezpz doctor` finds what would stop a job, and says what to do about it."""

from typing import NamedTuple

from ezpz.common.errors import EzpzError


class DoctorCheck(NamedTuple):
    name: str
    status: str
    """ok, warning or error."""
    message: str
    remedy: str | None = None

    @classmethod
    def of(cls, name: str, error: EzpzError | str, status: str = "error") -> "DoctorCheck":
        """Split an error into its cause and its remedy."""
        cause, semicolon, remedy = str(error).rpartition("; ")
        return (
            cls(name, status, cause, remedy)
            if semicolon
            else cls(name, status, remedy, "see above")
        )
