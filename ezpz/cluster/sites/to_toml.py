"""Writes a site's settings as a TOML site file, with secrets hidden and defaults left out."""

from typing import Any

import tomlkit

from ezpz.cluster.sites.schema import Site, SiteFabric, SiteSection
from ezpz.common.secrets import redact_command, redact_variables


def site_to_toml(site: Site) -> str:
    """Return the text of a site file that has all of a site's settings."""
    head = tomlkit.dumps({"name": site.name, "departures": _value(site.departures)})
    sections = {key: value for key, value in vars(site).items() if isinstance(value, SiteSection)}
    return f"{head}\n{sections_to_toml(**sections, directives=site.directives, queues=site.queues)}"


def sections_to_toml(**sections: Any) -> str:
    """Return TOML text for some tables of a cluster's site file, each one table or a list."""
    tables = {key: _value(section) for key, section in sections.items()}
    return tomlkit.dumps({key: table for key, table in tables.items() if table}).rstrip()


def _value(value: Any) -> Any:
    if isinstance(value, SiteSection):
        return _table(value)
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update(value)
        return table
    if not isinstance(value, list | tuple):
        return value
    if value and isinstance(value[0], SiteSection):
        return list(filter(None, map(_table, value)))
    return tomlkit.item(list(value)).multiline(len(str(value)) > 80)


def _table(section: SiteSection) -> dict[str, Any]:
    defaults, values = vars(type(section)()), redact_site_data(vars(section))
    own = {key: _value(value) for key, value in values.items() if value != defaults[key]}
    if isinstance(section, SiteFabric) and not section.recipes:
        own.pop("recipes", None)
        own |= {"recipes": []} if section.name else {}  # Or reading it back would make one.
    return {"source": "", "has_run": False, **own} if own else {}


def redact_site_data(value: Any, key: str = "") -> Any:
    """Hide the secrets in a site's settings, which `dataclasses.asdict` has made plain data."""
    if key in ("variables", "required"):
        return redact_variables(value, {})
    if isinstance(value, dict):
        return {name: redact_site_data(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [redact_site_data(item) for item in value]
    return redact_command([value], {})[0] if key == "url" else value
