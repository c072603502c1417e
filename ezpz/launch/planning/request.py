"""What a plan is made from: the user's wishes, and what was found out about the machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.launchers import Launcher
from ezpz.engines.interface import Engine


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    exports: Mapping[str, str] = field(default_factory=dict)
    binds: Sequence[str] = ()
    cpu_bind: str | None = None
    launcher_flags: Sequence[str] = ()
    depth: int | None = None
    gpu: str | None = None
    fabric: str = "auto"
    """auto, tcp or require; or check, which binds its libraries for any job."""


@dataclass(frozen=True)
class FabricFiles:
    libraries: Mapping[str, str] = field(default_factory=dict)
    """The site's libraries and all that they need, by the name that the loader asks for."""
    devices: Sequence[str] = ()


@dataclass(frozen=True)
class Surroundings:
    """What was found out about this machine, or drawn at random, before planning."""

    allocation: Allocation
    launcher: Launcher
    env: Mapping[str, str]
    cwd: str
    run_id: str
    port: int
    engine: Engine | None = None
    missing_paths: frozenset[str] = frozenset()
    """The site's folders that are known not to exist on the nodes."""
    hostname: str = "localhost"
    fabric: FabricFiles = field(default_factory=FabricFiles)
    attempt: int = 0
    checkout: tuple[str, str] | None = None
    """The root of a project whose code is imported live, and its folder to import from."""
    staleness: str | None = None
    """Why the image lacks that project's packages."""
