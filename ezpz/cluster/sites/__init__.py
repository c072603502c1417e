"""Loads the site files: one TOML file of facts for each known cluster.

To add a site, put NAME.toml in this folder, or in `user_sites_folder`, whose files add to these or
extend them. `schema` has the tables that a file may hold, and `to_toml` writes them back.
"""

import functools
import os
import re
import string
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.schedulers import SCHEDULER_NAMES
from ezpz.cluster.sites import schema
from ezpz.cluster.sites.schema import RECIPE_KEYS, FabricRecipe, Site, SiteFabric, SiteSection
from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.common.text import SETTINGS_LIMIT, read_toml

_INHERITED_SETTINGS = ("variables", "required", "provider", "toolkit")
_BUILT_IN = sorted(Path(__file__).parent.glob("*.toml"))
_LISTS = {"directives": schema.SiteDirective, "queues": schema.SiteQueue}
_SECTIONS = {
    name: kind
    for name, kind in Site.__annotations__.items()
    if isinstance(kind, type) and issubclass(kind, SiteSection) and kind is not SiteFabric
}
_KINDS = {
    str: "text in quotes",
    int: "a whole number",
    bool: "true or false",
    tuple: 'a list of texts, as ["a", "b"]',
    dict: 'a table of variables, as { NAME = "value" }',
}
_CHOICES = {"gpus.vendor": ("cuda", "rocm", "xpu"), "scheduler.name": SCHEDULER_NAMES}


@functools.cache
def built_in_sites() -> list[Site]:
    """Return the descriptions of clusters, such as Polaris, that ship with ezpz.

    Training code uses only these, since a user's site file may be newer than the ezpz in an image.
    """
    return list(_load(_BUILT_IN).values())


def detect_built_in_site(host: str, env: Mapping[str, str]) -> Site | None:
    """Return the built-in cluster description that matches a hostname or environment, or None."""
    return next((site for site in built_in_sites() if _is_detected(site, host, env)), None)


def _is_detected(site: Site, host: str, env: Mapping[str, str]) -> bool:
    if site.detect.host and re.match(site.detect.host, host):
        return True
    patterns = site.detect.variables.items()
    return any(name in env and re.search(pattern, env[name]) for name, pattern in patterns)


def user_sites_folder(env: Mapping[str, str]) -> Path:
    """Return the folder for the user's own site files, usually `~/.config/ezpz/sites`."""
    return Path(env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "ezpz/sites")  # noqa: PTH111


def all_sites(env: Mapping[str, str]) -> list[Site]:
    """Return all known clusters in the order of detection: the user's own, then the built-in."""
    return sorted(_load(_all_files(env)).values(), key=is_built_in_site)


def is_built_in_site(site: Site) -> bool:
    """Return whether a site is as ezpz ships it, with no file of the user's extending it."""
    return Path(site.files[-1]) in _BUILT_IN


def choose_site(wanted: str | None, host: str, env: Mapping[str, str]) -> Site | None:
    """Return the site that `--site` or `EZPZ_SITE` names, or else the one that `host` is in."""
    wanted = wanted or env.get("EZPZ_SITE")
    if not wanted:
        return next((site for site in all_sites(env) if _is_detected(site, host, env)), None)
    if wanted.lower() == "none":
        return None
    if wanted.endswith(".toml") or "/" in wanted:
        file = Path(wanted).absolute()
        return _load([*_all_files(env), file])[file.stem.lower()]
    sites = {site.key: site for site in all_sites(env)}
    if wanted.lower() not in sites:
        raise EzpzError(f"unknown site {wanted!r}; {did_you_mean(wanted.lower(), list(sites))}")
    return sites[wanted.lower()]


def _all_files(env: Mapping[str, str]) -> list[Path]:
    folders = [Path(entry) for entry in env.get("EZPZ_SITE_PATH", "").split(":") if entry]
    for folder in folders:
        if not folder.is_dir():
            raise EzpzError(f"EZPZ_SITE_PATH names {folder}, which is no folder; correct it")
    if os.path.isdir(user_sites_folder(env)):  # noqa: PTH112 (Path's raises if it may not look)
        folders.append(user_sites_folder(env))
    return [*_BUILT_IN, *(file for one in folders for file in sorted(one.glob("[!.]*.toml")))]


def _load(files: Sequence[Path]) -> dict[str, Site]:
    """Read site files. Each extends an earlier file of its name, or the site that it `extends`."""
    sites: dict[str, Site] = {}
    tables: dict[str, dict[str, Any]] = {}

    def add(file: Path, chain: Sequence[Path] = ()) -> None:
        own, key = read_toml(file, SETTINGS_LIMIT), file.stem.lower()
        parent = str(own.get("extends", key)).lower()
        if parent not in tables and parent != key:
            later = [one for one in files if one.stem.lower() == parent and one not in chain]
            if not later:
                hint = did_you_mean(parent, list(tables))
                raise EzpzError(f"{file} extends the unknown site {parent!r}; {hint}")
            add(later[0], [*chain, file])
        base = tables.get(parent, {})
        if parent != key:
            base = {name: value for name, value in base.items() if name not in ("name", "detect")}
        tables[key] = _extend(base, own)
        earlier = sites[parent].files if parent in sites else ()
        try:
            sites[key] = _make_site(key, tables[key], [*earlier, str(file)])
        except EzpzError as error:
            raise EzpzError(f"{file}: {error}") from None

    for file in files:
        if file.stem.lower() not in sites or str(file) not in sites[file.stem.lower()].files:
            add(file)
    return sites


def _extend(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    merged = merge_toml_tables(base, own)
    fabric, inherited = own.get("fabric"), base.get("fabric", {})
    if isinstance(fabric, dict) and "recipes" not in fabric and "recipes" in inherited:
        merged["fabric"] = {**merged["fabric"], "recipes": _inherited_recipes(inherited, fabric)}
    return merged


def _inherited_recipes(base: Mapping[str, Any], own: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the recipes of a site whose own [fabric] lists none.

    That table's settings hold for the inherited recipes. Its libraries and flags make a first one.
    """
    settings = {key: own[key] for key in _INHERITED_SETTINGS if key in own}
    parts = (RECIPE_KEYS & own.keys()) - settings.keys()
    recipes: list[dict[str, Any]] = [{"name": "site"}] if parts else []
    for recipe in base["recipes"]:
        if parts and recipe.get("name") == "site":
            continue
        kept = {key: base.get(key, "" if key == "plugin" else []) for key in parts}
        whole = merge_toml_tables(kept | recipe, settings)
        if isinstance(own.get("library_path"), list):
            whole["library_path"] = [*whole["library_path"], *own["library_path"]]
        recipes.append(whole)
    return recipes


def _make_site(key: str, data: Mapping[str, Any], files: Sequence[str]) -> Site:
    _check_keys(data, ["name", "extends", "departures", "fabric", *_LISTS, *_SECTIONS], "")
    sections: Any = {
        name: _make_section(kind, data.get(name, {}), name) for name, kind in _SECTIONS.items()
    }
    for name, kind in _LISTS.items():
        tables = data.get(name, [])
        if not isinstance(tables, list):
            raise EzpzError(f"{name} must be a list; head each one with [[{name}]]")
        sections[name] = [_make_section(kind, table, name) for table in tables]
    name = _checked(data.get("name", key), "", "name")
    departures = _checked(data.get("departures", []), (), "departures")
    fabric = _make_fabric(data.get("fabric", {}))
    site = Site(key, name, files, departures, fabric=fabric, **sections)
    detect = site.detect
    for pattern in (detect.host, *detect.suffixes, *detect.variables.values(), *site.launch.noise):
        try:
            re.compile(pattern)
        except re.error as error:
            raise EzpzError(f"{pattern!r} is no regular expression ({error}); correct it") from None
    return site


def merge_toml_tables(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `own`. Nested tables are merged, and other values are replaced."""
    merged = dict(base)
    for key, value in own.items():
        are_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge_toml_tables(base[key], value) if are_tables else value
    return merged


def _make_fabric(table: object) -> SiteFabric:
    if not isinstance(table, dict):
        raise EzpzError("fabric must be a table; head its keys with [fabric]")
    _check_keys(table, [*vars(SiteFabric()), *sorted(RECIPE_KEYS)], "fabric.")
    shared = {key: value for key, value in table.items() if key in RECIPE_KEYS}
    _make_section(FabricRecipe, shared, "fabric")
    own = {key: value for key, value in table.items() if key not in {*RECIPE_KEYS, "recipes"}}
    fabric: SiteFabric = _make_section(SiteFabric, own, "fabric")

    listed = table.get("recipes", [{"name": "site"}] if fabric.name else [])
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise EzpzError("fabric.recipes must be a list; head each one with [[fabric.recipes]]")
    tables = (merge_toml_tables(shared, one) for one in listed)
    fabric.recipes = [_make_section(FabricRecipe, one, "fabric.recipes") for one in tables]
    names = [recipe.name for recipe in fabric.recipes]
    for name in names:
        if name in schema.FABRIC_MODES:
            raise EzpzError(
                f"a recipe cannot be named {name}, which is a mode of --fabric (TCP always comes "
                "last by itself); give it another name"
            )
        if not re.fullmatch(r"\w[\w.+-]*", name, re.ASCII) or names.count(name) > 1:
            raise EzpzError(
                f"a recipe cannot be named {name!r}; give each a name of its own, of letters, "
                "digits and _.+-"
            )
    return fabric


def _make_section(kind: type[SiteSection], table: object, name: str) -> Any:
    if not isinstance(table, dict):
        raise EzpzError(f"{name} must be a table; head its keys with [{name}]")
    defaults = vars(kind())
    _check_keys(table, list(defaults), f"{name}.")
    return kind(**{k: _checked(value, defaults[k], f"{name}.{k}") for k, value in table.items()})


def _check_keys(table: Mapping[str, Any], known: Sequence[str], prefix: str) -> None:
    for key in table.keys() - set(known):
        raise EzpzError(f"unknown key {prefix}{key}; {did_you_mean(key, known)}")


def _checked(value: Any, default: object, name: str) -> Any:
    """Return a site file's value if it has the type of the key's default, and raise if not."""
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


def expand_env_vars(text: str, env: Mapping[str, str]) -> str:
    """Replace each `$NAME` in a text with its value in `env`. Unknown names stay as they are."""
    return string.Template(text).safe_substitute(env)


def job_has_directive(
    directive: schema.SiteDirective, env: Mapping[str, str], missing: frozenset[str]
) -> bool:
    """Return whether this job seems to have a given `#PBS` or `#SBATCH` line. True if in doubt."""
    name, _, part = directive.gives_variable.partition("=")
    lacks_variable = name and not (name in env and part in env[name])
    return not lacks_variable and expand_env_vars(directive.gives_path, env) not in missing


def find_scratch_dir(site: Site | None, env: Mapping[str, str]) -> Path:
    """Return a folder in which to build or unpack an image. A job's own TMPDIR may be too small."""
    local = expand_env_vars(site.storage.local, env) if site else ""
    is_usable = local not in ("", "/tmp") and os.access(local, os.W_OK)
    return Path(env.get("APPTAINER_TMPDIR") or (local if is_usable else tempfile.gettempdir()))
