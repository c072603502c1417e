"""Runs a build for the commands that need one."""

import functools
import os
import re
import sys
from typing import TYPE_CHECKING

from ezpz.cli.render.build import build_progress
from ezpz.cli.site_tools import site_tools, sites_torch, use_site, use_sites_proxy
from ezpz.common.errors import EzpzError
from ezpz.common.output import escape_line
from ezpz.common.processes import unwind_on_signals
from ezpz.images.store import Image, Store

if TYPE_CHECKING:
    from ezpz.images.build import Order
    from ezpz.images.project.reading import Project


def warn(text: str) -> None:
    print(f"ezpz: warning: {escape_line(text)}", file=sys.stderr)


def build_image(order: "Order", engine: str | None, verbose: bool = False) -> tuple[Image, bool]:
    """Return the image, and whether it had to be built."""
    from ezpz.images.build import Build
    from ezpz.yeet.sources import ImageSource

    unwind_on_signals()
    build = Build(store := Store(), order)
    found, scratch = site_tools(engine)
    site = use_sites_proxy()
    flags = site.container.flags if site and site.container.engine in ("", found.name) else ()
    open_builder = functools.partial(found.open_builder, site_flags=flags)
    image, is_new = build.run(open_builder, scratch, build_progress(verbose), warn)
    ImageSource(image.path, image.sha256, store.cache).manifest()
    return image, is_new


def say(text: str) -> None:
    print(f"ezpz: {escape_line(text)}", file=sys.stderr)


def lock_project(project: "Project", upgrade: bool = False) -> bool:
    """Return whether the lock changed."""
    from ezpz.images.lock import make_lock

    use_sites_proxy()
    return make_lock(project, upgrade, first_torch=sites_torch, say=say)


def order_of_project() -> "Order":
    """Return the order for the image of the project here, whose lock is then up to date."""
    from ezpz.images.build import Order
    from ezpz.images.lock import StaleLock, read_lock
    from ezpz.images.overlay import check_local_files
    from ezpz.images.project.reading import find_project

    project = find_project()
    try:
        check_local_files(project, lock := read_lock(project))
        is_old = re.search(r"^# format: [12]$", lock.text, re.MULTILINE)
        if is_old and project.tool not in (None, "pip"):
            warn(f"ezpz.lock was made without asking {project.tool}; `ezpz lock` asks it")
    except StaleLock:
        say(f"locking {project.name}'s packages")
        lock_project(project)
    base = None if project.base else os.environ.get("EZPZ_BASE")
    return Order(project, base=base, keeps_base=True, keeps_earlier_base=True)


def current_image(order: "Order") -> Image | None:
    from ezpz.images.build import Build

    return Build(Store(), order).current()


def project_image(engine: str | None, site: str | None, dry_run: bool = False) -> str:
    """Return the name of the project's image, which is built first if need be."""
    use_site(site)
    if dry_run:
        from ezpz.images.project.reading import find_project

        if not Store().find(tag := find_project().tag):
            raise EzpzError(f"a dry run builds nothing, and {tag} is not built; `ezpz image build`")
        return tag
    if image := current_image(order := order_of_project()):
        return image.name
    say("building this project's image")
    return build_image(order, engine)[0].name
