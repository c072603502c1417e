"""What a plan is made from: the user's wishes, and what was found out about the machine."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.launchers import Launcher
from ezpz.cluster.scratch import user_folder
from ezpz.cluster.startup import DEFAULT_START_TIMEOUT
from ezpz.engines.interface import Engine
from ezpz.launch.planning.layout import Counts
from ezpz.node.nested import Nested


class Request(NamedTuple):
    """What the user asked for. None is for ezpz to detect."""

    command: Sequence[str] = ()
    exports: Mapping[str, str] = {}
    binds: Sequence[str] = ()
    cpu_bind: str | None = None
    launcher_flags: Sequence[str] = ()
    depth: int | None = None
    gpu: str | None = None
    fabric: str = "auto"
    """auto, tcp or require; or check, which binds its libraries for any job."""
    counts: Counts = Counts()
    image: str | None = None
    hostfile: Path | None = None
    launcher: str | None = None
    engine: str | None = None
    site: str | None = None
    only_here: bool = False
    """Whether to use this machine alone, even inside a job."""


class FabricFiles(NamedTuple):
    libraries: Mapping[str, str] = {}
    """The site's libraries and all that they need, by the name that the loader asks for."""
    devices: Sequence[str] = ()


class Surroundings(NamedTuple):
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
    fabric: FabricFiles = FabricFiles()
    attempt: int = 0
    checkout: tuple[str, str] | None = None
    """The root of a project whose code is imported live, and its folder to import from."""
    staleness: str | None = None
    """Why the image lacks that project's packages."""
    nested_in_script: Nested | None = None
    private_folder: str = str(user_folder("/tmp"))
    """This user's own on this machine, where the launcher's hostfile goes."""
    start_timeout: float = DEFAULT_START_TIMEOUT
