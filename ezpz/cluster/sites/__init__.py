"""Anywhere: facts about known machines, one TOML file each. Users' files add to them."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.sites.schema import RECIPE_KEYS, Site, make_site, merge
from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.common.text import SETTINGS_LIMIT, read_toml

_SETTINGS = ("variables", "required", "provider", "toolkit")
_BUILT_IN = sorted(Path(__file__).parent.glob("*.toml"))


@functools.cache
def built_in_sites() -> list[Site]:
    """All that the runtime knows: a user's file may be newer than the ezpz in an image."""
    return list(_load(_BUILT_IN).values())


def detect_site(
    host: str, env: Mapping[str, str], sites: Sequence[Site] | None = None
) -> Site | None:
    sites = built_in_sites() if sites is None else sites
    return next((site for site in sites if site.matches(host, env)), None)


def user_folder(env: Mapping[str, str]) -> Path:
    return Path(env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "ezpz/sites")  # noqa: PTH111


def all_sites(env: Mapping[str, str]) -> list[Site]:
    """Return the user's sites, then the built-in ones, which is the order of detection."""
    sites = _load(_all_files(env)).values()
    return sorted(sites, key=is_built_in)


def is_built_in(site: Site) -> bool:
    """Whether no file of the user's has a part in it."""
    return Path(site.files[-1]) in _BUILT_IN


def choose_site(wanted: str | None, host: str, env: Mapping[str, str]) -> Site | None:
    """Return the site that `wanted` or `EZPZ_SITE` names, or else the one that `host` is in."""
    if not (wanted := wanted or env.get("EZPZ_SITE")):
        return detect_site(host, env, all_sites(env))
    if wanted.lower() == "none":
        return None
    if wanted.endswith(".toml") or "/" in wanted:
        file = Path(wanted).absolute()
        return _load([*_all_files(env), file])[_key(file)]
    sites = {site.key: site for site in all_sites(env)}
    if wanted.lower() not in sites:
        raise EzpzError(f"unknown site {wanted!r}; {did_you_mean(wanted.lower(), list(sites))}")
    return sites[wanted.lower()]


def _all_files(env: Mapping[str, str]) -> list[Path]:
    files = list(_BUILT_IN)
    for entry in map(Path, filter(None, env.get("EZPZ_SITE_PATH", "").split(":"))):
        if not entry.is_dir():
            raise EzpzError(f"EZPZ_SITE_PATH names {entry}, which is no folder; correct it")
        files += sorted(entry.glob("[!.]*.toml"))
    if os.path.isdir(folder := user_folder(env)):  # noqa: PTH112 (Path's raises if it may not look)
        files += sorted(folder.glob("[!.]*.toml"))
    return files


def _key(file: Path) -> str:
    return file.stem.lower()


def _load(files: Sequence[Path]) -> dict[str, Site]:
    """A file extends an earlier one of the same name, or the site that it names."""
    sites: dict[str, Site] = {}
    tables: dict[str, dict[str, Any]] = {}

    def add(file: Path, chain: Sequence[Path] = ()) -> None:
        own, key = read_toml(file, SETTINGS_LIMIT), _key(file)
        parent = str(own.get("extends", key)).lower()
        if parent not in tables and parent != key:
            later = [other for other in files if _key(other) == parent and other not in chain]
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
            sites[key] = make_site(key, tables[key], [*earlier, str(file)])
        except EzpzError as error:
            raise EzpzError(f"{file}: {error}") from None

    for file in files:
        if _key(file) not in sites or str(file) not in sites[_key(file)].files:
            add(file)
    return sites


def _extend(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    merged = merge(base, own)
    fabric, inherited = own.get("fabric"), base.get("fabric", {})
    if isinstance(fabric, dict) and "recipes" not in fabric and "recipes" in inherited:
        merged["fabric"] = {**merged["fabric"], "recipes": _inherited_recipes(inherited, fabric)}
    return merged


def _inherited_recipes(base: Mapping[str, Any], own: Mapping[str, Any]) -> list[dict[str, Any]]:
    """`own` is a [fabric] that lists no recipes.

    Its settings hold for all that it inherits. Its libraries and flags are a recipe before them.
    """
    settings = {key: own[key] for key in _SETTINGS if key in own}
    parts = (RECIPE_KEYS & own.keys()) - settings.keys()
    recipes: list[dict[str, Any]] = [{"name": "site"}] if parts else []
    for recipe in base["recipes"]:
        if parts and recipe.get("name") == "site":
            continue
        kept = {key: base.get(key, "" if key == "plugin" else []) for key in parts}
        whole = merge(kept | recipe, settings)
        if isinstance(own.get("library_path"), list):
            whole["library_path"] = [*whole["library_path"], *own["library_path"]]
        recipes.append(whole)
    return recipes
