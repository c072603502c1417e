"""What a project's `[tool.uv]` says about source builds, which ezpz's builds follow as uv's do."""

from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, read_toml
from ezpz.images.build_settings import BuildTable, read_settings
from ezpz.images.pins import canonical
from ezpz.images.project.pyproject import workspace_of

_PER_PACKAGE = {
    "extra-build-variables": "env",
    "config-settings-package": "config_settings",
    "extra-build-dependencies": "requires",
}


class UvBuilds(NamedTuple):
    table: BuildTable
    """Unlike one in ezpz.toml, a package's settings do not keep it from coming as a wheel."""
    from_source: list[str]


def read_uv_builds(root: Path) -> UvBuilds:
    top = workspace_of(root) or root
    settings: dict[str, Any] = {}
    for file, keys in ((top / "pyproject.toml", ("tool", "uv")), (top / "uv.toml", ())):
        if file.is_file() and isinstance(found := get_nested(read_toml(file), *keys), dict):
            settings |= found
    try:
        return _translate(settings)
    except (AttributeError, KeyError, TypeError):
        raise EzpzError(
            f"uv's build settings in {top} are misshapen; `uv lock` says which"
        ) from None


def _translate(settings: dict[str, Any]) -> UvBuilds:
    packages: dict[str, dict[str, Any]] = {}
    for uvs_key, key in _PER_PACKAGE.items():
        for name, value in settings.get(uvs_key, {}).items():
            if key == "env":  # uv expands nothing.
                value = {variable: text.replace("$", "$$") for variable, text in value.items()}
            elif key == "requires":  # A build sees the image's own version of those that match it.
                tools = [{"requirement": one} if isinstance(one, str) else one for one in value]
                value = [one["requirement"] for one in tools if not one.get("match-runtime")]
            packages.setdefault(canonical(name), {})[key] = value
    table = BuildTable(
        read_settings({"config_settings": settings.get("config-settings", {})}, "tool.uv"),
        {name: read_settings(own, "tool.uv") for name, own in packages.items()},
    )
    return UvBuilds(table, sorted(map(canonical, settings.get("no-binary-package", ()))))
