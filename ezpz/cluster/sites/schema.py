"""What a site file can say. docs/reference/sites.md describes each key."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, repr=False)
class SiteSection:
    source: str = ""
    has_run: bool = False
    """Whether anyone has run ezpz on the site with these settings."""


@dataclass(eq=False, repr=False)
class SiteDetection(SiteSection):
    host: str = ""
    suffixes: Sequence[str] = ()
    """Patterns for what a node's names on the site's networks have after its own."""
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class SiteScheduler(SiteSection):
    name: str = ""
    queue: str = ""
    queue_option: str = ""
    filesystems: str = ""


@dataclass(eq=False, repr=False)
class SiteQueue(SiteSection):
    """A queue and the jobs that it takes. A limit of 0 is none."""

    name: str = ""
    min_nodes: int = 0
    max_nodes: int = 0
    max_minutes: int = 0
    allows_chains: bool = True
    is_default: bool = True
    """Whether a job that names no queue may go there."""


@dataclass(eq=False, repr=False)
class SiteDirective(SiteSection):
    text: str = ""
    gives_path: str = ""
    gives_variable: str = ""
    """NAME=PART: the job has the directive if that variable holds that text."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Settings of the fabric that depend on it."""


@dataclass(eq=False, repr=False)
class SiteLaunchSettings(SiteSection):
    launcher: str = ""
    ranks_per_node: int = 0
    cpu_bind: str = ""
    noise: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class SiteGpus(SiteSection):
    vendor: str = ""
    per_node: int = 0
    tiles_per_card: int = 1
    toolkit: str = ""
    """The release of CUDA, ROCm or oneAPI that an image should have here."""


@dataclass(eq=False, repr=False)
class SiteStorage(SiteSection):
    local: str = "/tmp"
    shared: Sequence[str] = ()


@dataclass(eq=False, repr=False)
class EnvModules(SiteSection):
    modules: Sequence[str] = ()
    module_paths: Sequence[str] = ()


@dataclass(eq=False, repr=False)
class SiteContainerSettings(EnvModules):
    engine: str = ""
    flags: Sequence[str] = ()
    gpu_flags: bool = True
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class SiteProxy(SiteSection):
    url: str = ""
    no_proxy: str = "localhost,127.0.0.1"


@dataclass(eq=False, repr=False)
class FabricRecipe(EnvModules):
    """One way to put an image's collectives on the fabric."""

    name: str = ""
    provider: str = ""
    """What the library's log must show. Empty: anything but TCP. "any": TCP too."""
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
    def needed(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.plugin, *self.libraries, *self.preload])))


@dataclass(eq=False, repr=False)
class SiteFabric(SiteSection):
    name: str = ""
    domain: str = ""
    recipes: Sequence[FabricRecipe] = ()
    """Each with what the file's [fabric] says for all. TCP, which comes last, is not listed."""


@dataclass(eq=False, repr=False)
class Site:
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

    def matches(self, host: str, env: Mapping[str, str]) -> bool:
        if self.detect.host and re.match(self.detect.host, host):
            return True
        patterns = self.detect.variables.items()
        return any(name in env and re.search(text, env[name]) for name, text in patterns)

    def proxy_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return nothing if the user has chosen a proxy, or none."""
        names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        if not self.proxy.url or any(name in env for name in names):
            return {}
        exceptions = env.get("no_proxy", self.proxy.no_proxy)
        return {**dict.fromkeys(names, self.proxy.url), "no_proxy": exceptions}


ANY_PROVIDER = "any"
FABRIC_MODES = ("auto", "tcp", "require")
"""What `--fabric` takes besides a recipe's name."""
RECIPE_KEYS = frozenset(vars(FabricRecipe()).keys() - vars(SiteFabric()).keys())
"""In [fabric] itself, these hold for every recipe."""
