"""The site's folders, and where on a node images are staged and unpacked."""

import os
import string
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.sites.schema import Directive, Site


def expand_variables(text: str, env: Mapping[str, str]) -> str:
    return string.Template(text).safe_substitute(env)


def site_paths(allocation: Allocation, env: Mapping[str, str]) -> list[str]:
    """Return the site's node-local folder, then its shared ones."""
    site = allocation.site
    paths = [site.storage.local, *site.storage.shared] if site else ["/tmp"]
    return [expand_variables(path, env) for path in paths]


def missing_paths(allocation: Allocation, env: Mapping[str, str]) -> frozenset[str]:
    """Only a compute node can tell."""
    if not allocation.local_host:
        return frozenset()
    directives = allocation.site.directives if allocation.site else ()
    given = (expand_variables(directive.gives_path, env) for directive in directives)
    paths = (*site_paths(allocation, env), *filter(None, given), env.get("HOME", "/"))
    return frozenset(path for path in paths if not os.path.exists(path))  # noqa: PTH110 (never raises)


def has_directive(directive: Directive, env: Mapping[str, str], missing: frozenset[str]) -> bool:
    """True also where nothing can tell."""
    name, _, part = directive.gives_variable.partition("=")
    lacks_variable = name and not (name in env and part in env[name])
    return not lacks_variable and expand_variables(directive.gives_path, env) not in missing


def choose_stage_dir(
    allocation: Allocation, env: Mapping[str, str], cwd: str, missing: frozenset[str]
) -> str:
    if chosen := env.get("EZPZ_STAGE_DIR"):
        return str(Path(cwd, chosen))
    local = site_paths(allocation, env)[0]
    return "/tmp" if local in missing else local


def find_stage_dir(allocation: Allocation) -> str:
    env = os.environ
    return choose_stage_dir(allocation, env, str(Path.cwd()), missing_paths(allocation, env))


def find_scratch(site: Site | None) -> Path:
    """Return where to build, convert or unpack an image. A scheduler's own TMPDIR may be small."""
    local = expand_variables(site.storage.local, os.environ) if site else ""
    is_usable = local not in ("", "/tmp") and os.access(local, os.W_OK)
    return Path(os.getenv("APPTAINER_TMPDIR") or (local if is_usable else tempfile.gettempdir()))
