"""The tables of a site file, as dataclasses. docs/reference/sites.md describes each key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import dataclass_transform


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False, repr=False)
class SiteSection:
    """A table of a cluster's TOML file, with its facts' source. Subclasses are dataclasses."""

    source: str = ""
    has_run: bool = False
    """Whether anyone has run ezpz on the site with these settings."""

    def __init_subclass__(cls) -> None:
        dataclass(eq=False, repr=False)(cls)


class SiteDetection(SiteSection):
    """The [detect] table of a cluster's TOML file: hostnames and variables that identify it."""

    host: str = ""
    suffixes: Sequence[str] = ()
    """Patterns for what a node's names on the site's networks have after its own."""
    variables: Mapping[str, str] = field(default_factory=dict)


class SiteScheduler(SiteSection):
    """The [scheduler] table of a cluster's TOML file: Slurm or PBS, and defaults for new jobs."""

    name: str = ""
    queue: str = ""
    queue_option: str = ""
    filesystems: str = ""


class SiteQueue(SiteSection):
    """One of a site's queues, and the jobs that it takes. A limit of 0 means no limit."""

    name: str = ""
    min_nodes: int = 0
    max_nodes: int = 0
    max_minutes: int = 0
    allows_chains: bool = True
    is_default: bool = True
    """Whether a job that names no queue may go there."""


class SiteDirective(SiteSection):
    """A `#PBS` or `#SBATCH` line that a site's jobs need, and how to tell that a job has it."""

    text: str = ""
    gives_path: str = ""
    gives_variable: str = ""
    """NAME=PART: a job has the directive if that variable contains that text."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The fabric's variables that depend on the directive."""


class SiteLaunchSettings(SiteSection):
    """The [launch] table of a cluster's TOML file: the defaults for `ezpz launch`."""

    launcher: str = ""
    ranks_per_node: int = 0
    cpu_bind: str = ""
    noise: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


class SiteGpus(SiteSection):
    """A site file's [gpus]: the GPUs of each compute node."""

    vendor: str = ""
    per_node: int = 0
    tiles_per_card: int = 1
    toolkit: str = ""
    """The release of CUDA, ROCm or oneAPI that an image should have here."""


class SiteStorage(SiteSection):
    """A site file's [storage]: each node's own disk, and the shared file systems."""

    local: str = "/tmp"
    shared: Sequence[str] = ()


class EnvModules(SiteSection):
    """Environment modules for `module load`, and the folders for `module use`."""

    modules: Sequence[str] = ()
    module_paths: Sequence[str] = ()


class SiteContainerSettings(EnvModules):
    """A site file's [container]: the container engine, with its modules and flags."""

    engine: str = ""
    flags: Sequence[str] = ()
    gpu_flags: bool = True
    variables: Mapping[str, str] = field(default_factory=dict)


class SiteProxy(SiteSection):
    """A site file's [proxy]: the HTTP proxy through which compute nodes reach the internet."""

    url: str = ""
    no_proxy: str = "localhost,127.0.0.1"


class FabricRecipe(EnvModules):
    """A set of host libraries and variables with which a container may use the fast network."""

    name: str = ""
    provider: str = ""
    """What the library's log must show. If empty, anything but TCP passes; if "any", TCP too."""
    toolkit: str = ""
    plugin: str = ""
    libraries: Sequence[str] = ()
    preload: Sequence[str] = ()
    library_path: Sequence[str] = ()
    binds: Sequence[str] = ()
    devices: Sequence[str] = ()
    engine_flags: Sequence[str] = ()
    watches: Sequence[str] = ()
    """Patterns of the host's files, besides the libraries, whose change calls for a new trial."""
    variables: Mapping[str, str] = field(default_factory=dict)
    required: Mapping[str, str] = field(default_factory=dict)

    @property
    def needed_libs(self) -> list[str]:
        """The host libraries that a container needs for this network setup, each once."""
        return list(dict.fromkeys(filter(None, [self.plugin, *self.libraries, *self.preload])))


class SiteFabric(SiteSection):
    """The [fabric] table of a cluster's TOML file: its interconnect, and how containers use it."""

    name: str = ""
    domain: str = ""
    recipes: Sequence[FabricRecipe] = ()
    """In the order of trial, each with the keys of [fabric] merged in. TCP is not listed."""


@dataclass(eq=False, repr=False)
class Site:
    """A known cluster: all the settings from its site files."""

    key: str
    name: str
    files: Sequence[str]
    departures: Sequence[str]
    directives: Sequence[SiteDirective]
    queues: Sequence[SiteQueue]
    detect: SiteDetection
    scheduler: SiteScheduler
    launch: SiteLaunchSettings
    gpus: SiteGpus
    storage: SiteStorage
    container: SiteContainerSettings
    python: EnvModules
    proxy: SiteProxy
    fabric: SiteFabric

    def proxy_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return `https_proxy` and the like for this site, unless the user has set any of them."""
        names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        if not self.proxy.url or any(name in env for name in names):
            return {}
        exceptions = env.get("no_proxy", self.proxy.no_proxy)
        return {**dict.fromkeys(names, self.proxy.url), "no_proxy": exceptions}


ANY_PROVIDER = "any"
FABRIC_MODES = ("auto", "tcp", "require")
"""What `--fabric` takes besides a recipe's name."""
RECIPE_KEYS = frozenset(vars(FabricRecipe()).keys() - vars(SiteFabric()).keys())
"""The keys that hold for every recipe when they stand in [fabric] itself."""
