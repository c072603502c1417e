"""The few calls with which a build drives an OCI engine."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

DEFAULT_COMMAND = 'CMD ["python3"]'
WHOLE_IMAGE = "check that it is a whole Linux image"


class BuildStep(NamedTuple):
    image: str
    argv: Sequence[str]
    context: Path
    user: str
    limits: Sequence[str]
    variables: Mapping[str, str] = {}
    labels: Mapping[str, str] = {}


class Client(Protocol):
    def run(self, step: BuildStep, remedy: str, commit_as: str | None = None) -> list[str]: ...

    def inspect(self, name: str) -> Mapping[str, Any] | None: ...

    def pull(self, name: str, remedy: str) -> None: ...

    def push(self, name: str, remedy: str) -> None: ...

    def load(self, archive: Path) -> str: ...

    def import_tarball(self, tarball: Path, name: str) -> None: ...

    def tag(self, image: str, name: str) -> None: ...

    def remove(self, name: str) -> None: ...


def loaded_name(lines: Sequence[str]) -> str:
    """The last line is `Loaded image: NAME`."""
    return lines[-1].split()[-1]
