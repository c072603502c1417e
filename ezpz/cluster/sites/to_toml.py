"""Writes a site's settings as TOML that reads back, with no secret in it."""

import json
from collections.abc import Iterator
from typing import Any

from ezpz.cluster.sites.schema import Site, SiteFabric, SiteSection
from ezpz.common.secrets import redact_command, redact_variables


def site_to_toml(site: Site) -> str:
    lines = [f"name = {toml(site.name)}", f"departures = {toml(site.departures)}"]
    for key, section in vars(site).items():
        if isinstance(section, SiteSection) and not isinstance(section, SiteFabric):
            lines += table_lines(f"[{key}]", section)
    lines += fabric_lines(site.fabric)
    for directive in site.directives:
        lines += table_lines("[[directives]]", directive)
    for queue in site.queues:
        lines += table_lines("[[queues]]", queue)
    return "\n".join(lines)


def fabric_lines(fabric: SiteFabric) -> Iterator[str]:
    yield from table_lines("[fabric]", fabric)
    if fabric.name and not fabric.recipes:
        yield "recipes = []"
    for recipe in fabric.recipes:
        yield from table_lines("[[fabric.recipes]]", recipe)


def table_lines(head: str, section: SiteSection) -> Iterator[str]:
    """Yield nothing for a table that has only defaults."""
    defaults = vars(type(section)())
    values = without_secrets(vars(section))
    if own := {k: v for k, v in values.items() if k != "recipes" and v != defaults[k]}:
        yield f"\n{head}"
        for key, value in ({"source": "", "has_run": False} | own).items():
            yield f"{key} = {toml(value)}"


def without_secrets(value: Any, key: str = "") -> Any:
    if key in ("variables", "required"):
        return redact_variables(value, {})
    if isinstance(value, dict):
        return {name: without_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return redact_command([value], {})[0] if key == "url" else value


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    text = json.dumps(value, ensure_ascii=False)
    return json.dumps(value, ensure_ascii=False, indent=2) if len(text) > 80 else text
