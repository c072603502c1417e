"""What a site file can say. docs/reference/sites.md describes each key."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ezpz.common.errors import EzpzError, did_you_mean


@dataclass(eq=False, repr=False)
class Section:
    source: str = ""
    has_run: bool = False
    """Whether anyone has run ezpz on the site with these settings."""


@dataclass(eq=False, repr=False)
class Detect(Section):
    host: str = ""
    suffixes: Sequence[str] = ()
    """Patterns for what a node's names on the site's networks have after its own."""
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Scheduler(Section):
    name: str = ""
    queue: str = ""
    queue_option: str = ""
    filesystems: str = ""


@dataclass(eq=False, repr=False)
class Queue(Section):
    """A queue and the jobs that it takes. A limit of 0 is none."""

    name: str = ""
    min_nodes: int = 0
    max_nodes: int = 0
    max_minutes: int = 0
    allows_chains: bool = True
    is_default: bool = True
    """Whether a job that names no queue may go there."""


@dataclass(eq=False, repr=False)
class Directive(Section):
    text: str = ""
    gives_path: str = ""
    gives_variable: str = ""
    """NAME=PART: the job has the directive if that variable holds that text."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Settings of the fabric that depend on it."""


@dataclass(eq=False, repr=False)
class LaunchSettings(Section):
    launcher: str = ""
    ranks_per_node: int = 0
    cpu_bind: str = ""
    noise: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Gpus(Section):
    vendor: str = ""
    per_node: int = 0
    tiles_per_card: int = 1
    toolkit: str = ""
    """The release of CUDA, ROCm or oneAPI that an image should have here."""


@dataclass(eq=False, repr=False)
class Storage(Section):
    local: str = "/tmp"
    shared: Sequence[str] = ()


@dataclass(eq=False, repr=False)
class Modules(Section):
    modules: Sequence[str] = ()
    module_paths: Sequence[str] = ()


@dataclass(eq=False, repr=False)
class ContainerSettings(Modules):
    engine: str = ""
    flags: Sequence[str] = ()
    gpu_flags: bool = True
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Proxy(Section):
    url: str = ""
    no_proxy: str = "localhost,127.0.0.1"


@dataclass(eq=False, repr=False)
class Recipe(Modules):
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
class Fabric(Section):
    name: str = ""
    domain: str = ""
    recipes: Sequence[Recipe] = ()
    """Each with what the file's [fabric] says for all. TCP, which comes last, is not listed."""


@dataclass(eq=False, repr=False)
class Site:
    key: str
    name: str
    files: Sequence[str]
    departures: Sequence[str]
    directives: Sequence[Directive]
    queues: Sequence[Queue]
    detect: Detect
    scheduler: Scheduler
    launch: LaunchSettings
    gpus: Gpus
    storage: Storage
    container: ContainerSettings
    python: Modules
    proxy: Proxy
    fabric: Fabric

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


_SECTIONS: dict[str, type[Section]] = {
    "detect": Detect,
    "scheduler": Scheduler,
    "launch": LaunchSettings,
    "gpus": Gpus,
    "storage": Storage,
    "container": ContainerSettings,
    "python": Modules,
    "proxy": Proxy,
}
_LISTS: dict[str, type[Section]] = {"directives": Directive, "queues": Queue}
_KINDS = {
    str: "text in quotes",
    int: "a whole number",
    bool: "true or false",
    tuple: 'a list of texts, as ["a", "b"]',
    dict: 'a table of variables, as { NAME = "value" }',
}
ANY_PROVIDER = "any"
FABRIC_MODES = ("auto", "tcp", "require")
"""What `--fabric` takes besides a recipe's name."""
RECIPE_KEYS = frozenset(vars(Recipe()).keys() - vars(Fabric()).keys())
"""In [fabric] itself, these hold for every recipe."""
_CHOICES = {"gpus.vendor": ("cuda", "rocm", "xpu"), "scheduler.name": ("pbs", "slurm")}


def make_site(key: str, data: Mapping[str, Any], files: Sequence[str]) -> Site:
    _check_keys(data, ["name", "extends", "departures", "fabric", *_LISTS, *_SECTIONS], "")
    sections: Any = {
        name: _make_section(kind, data.get(name, {}), name) for name, kind in _SECTIONS.items()
    }
    for name, kind in _LISTS.items():
        if not isinstance(tables := data.get(name, []), list):
            raise EzpzError(f"{name} must be a list; head each one with [[{name}]]")
        sections[name] = [_make_section(kind, table, name) for table in tables]
    site = Site(
        key,
        _checked(data.get("name", key), "", "name"),
        files,
        _checked(data.get("departures", []), (), "departures"),
        fabric=_make_fabric(data.get("fabric", {})),
        **sections,
    )
    detect = site.detect
    for pattern in (detect.host, *detect.suffixes, *detect.variables.values(), *site.launch.noise):
        try:
            re.compile(pattern)
        except re.error as error:
            raise EzpzError(f"{pattern!r} is no regular expression ({error}); correct it") from None
    return site


def merge(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge, and anything else is replaced."""
    merged = dict(base)
    for key, value in own.items():
        are_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if are_tables else value
    return merged


def _make_fabric(table: object) -> Fabric:
    if not isinstance(table, dict):
        raise EzpzError("fabric must be a table; head its keys with [fabric]")
    _check_keys(table, [*vars(Fabric()), *sorted(RECIPE_KEYS)], "fabric.")
    shared = {key: value for key, value in table.items() if key in RECIPE_KEYS}
    _make_section(Recipe, shared, "fabric")
    own = {key: value for key, value in table.items() if key not in {*RECIPE_KEYS, "recipes"}}
    fabric: Fabric = _make_section(Fabric, own, "fabric")

    listed = table.get("recipes", [{"name": "site"}] if fabric.name else [])
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise EzpzError("fabric.recipes must be a list; head each one with [[fabric.recipes]]")
    recipes = [_make_section(Recipe, merge(shared, entry), "fabric.recipes") for entry in listed]
    names = [recipe.name for recipe in recipes]
    for name in names:
        if name in FABRIC_MODES:
            raise EzpzError(
                f"a recipe cannot be named {name}, which is a mode of --fabric (TCP always comes "
                "last by itself); give it another name"
            )
        if not re.fullmatch(r"\w[\w.+-]*", name, re.ASCII) or names.count(name) > 1:
            raise EzpzError(
                f"a recipe cannot be named {name!r}; give each a name of its own, of letters, "
                "digits and _.+-"
            )
    fabric.recipes = recipes
    return fabric


def _make_section(kind: type[Section], table: object, name: str) -> Any:
    if not isinstance(table, dict):
        raise EzpzError(f"{name} must be a table; head its keys with [{name}]")
    defaults = vars(kind())
    _check_keys(table, list(defaults), f"{name}.")
    return kind(**{k: _checked(value, defaults[k], f"{name}.{k}") for k, value in table.items()})


def _check_keys(table: Mapping[str, Any], known: Sequence[str], prefix: str) -> None:
    for key in table.keys() - set(known):
        raise EzpzError(f"unknown key {prefix}{key}; {did_you_mean(key, known)}")


def _checked(value: Any, default: object, name: str) -> Any:
    if isinstance(default, dict):
        is_right = isinstance(value, dict) and all(
            key.isidentifier() and type(item) in (str, int) for key, item in value.items()
        )
        value = {key: str(item) for key, item in value.items()} if is_right else value
    elif isinstance(default, tuple):
        is_right = isinstance(value, list) and all(isinstance(item, str) for item in value)
    else:
        is_right = type(value) is type(default) and not (isinstance(value, int) and value < 0)
    if not is_right:
        raise EzpzError(f"{name} cannot be {value!r}; write {_KINDS[type(default)]}")
    if value and name in _CHOICES and value not in _CHOICES[name]:
        raise EzpzError(f"{name} cannot be {value!r}; choose {', '.join(_CHOICES[name])}")
    return value
