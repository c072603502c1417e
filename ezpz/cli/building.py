"""Shows the steps of a build: a live line on a terminal, plain lines in a log."""

import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ezpz.cli.options import use_site
from ezpz.common.errors import EzpzError
from ezpz.common.output import escape_line, is_level_shown
from ezpz.common.processes import unwind_on_signals
from ezpz.engines.site_tools import find_engine_and_scratch, torch_version_for_site, use_site_proxy
from ezpz.images.steps import BuildProgress
from ezpz.store import SifImage, Store

if TYPE_CHECKING:
    from ezpz.images.build import BuildRequest
    from ezpz.project.config import Project


# MERGED ezpz.cli.building
# Runs a build for the commands that need one.


def warn(text: str) -> None:
    print(f"ezpz: warning: {escape_line(text)}", file=sys.stderr)


def build_image(
    order: "BuildRequest", engine: str | None, verbose: bool = False
) -> tuple[SifImage, bool]:
    """Return the image, and whether it had to be built."""
    from ezpz.images.build import ImageBuild
    from ezpz.yeet.sources import ImageSource

    unwind_on_signals()
    build = ImageBuild(store := Store(), order)
    found, scratch = find_engine_and_scratch(engine)
    site = use_site_proxy()
    flags = site.container.flags if site and site.container.engine in ("", found.name) else ()
    open_builder = functools.partial(found.open_builder, site_flags=flags)
    image, is_new = build.run(open_builder, scratch, build_progress(verbose), warn)
    ImageSource(image.path, image.sha256, store.cache).manifest()
    return image, is_new


def say(text: str) -> None:
    print(f"ezpz: {escape_line(text)}", file=sys.stderr)


def lock_project(project: "Project", upgrade: bool = False) -> bool:
    """Return whether the lock changed."""
    from ezpz.project.locking import write_lock

    use_site_proxy()
    return write_lock(project, upgrade, first_torch=torch_version_for_site, say=say)


def order_of_project() -> "BuildRequest":
    """Return the order for the image of the project here, whose lock is then up to date."""
    from ezpz.images.build import BuildRequest
    from ezpz.project.config import find_project
    from ezpz.project.install import check_local_packages
    from ezpz.project.lock import StaleLockError, read_lock

    project = find_project()
    try:
        check_local_packages(project, lock := read_lock(project))
        is_old = re.search(r"^# format: [12]$", lock.text, re.MULTILINE)
        if is_old and project.tool not in (None, "pip"):
            warn(f"ezpz.lock was made without asking {project.tool}; `ezpz lock` asks it")
    except StaleLockError:
        say(f"locking {project.name}'s packages")
        lock_project(project)
    base = None if project.base else os.environ.get("EZPZ_BASE")
    return BuildRequest(project, base=base, keeps_base=True, keeps_earlier_base=True)


def current_image(order: "BuildRequest") -> SifImage | None:
    from ezpz.images.build import ImageBuild

    return ImageBuild(Store(), order).current()


def ensure_project_image(engine: str | None, site: str | None, dry_run: bool = False) -> str:
    """Return the name of the project's image, which is built first if need be."""
    use_site(site)
    if dry_run:
        from ezpz.project.config import find_project

        if not Store().find(tag := find_project().tag):
            raise EzpzError(f"a dry run builds nothing, and {tag} is not built; `ezpz image build`")
        return tag
    if image := current_image(order := order_of_project()):
        return image.name
    say("building this project's image")
    return build_image(order, engine)[0].name


# MERGED ezpz.cli.render.build
# Shows the steps of a build: a live line on a terminal, plain lines in a log.


def build_progress(verbose: bool) -> BuildProgress:
    @contextlib.contextmanager
    def step(title: str) -> Iterator[Callable[[str], None]]:
        started = time.monotonic()
        is_live = sys.stderr.isatty() and not verbose
        if is_live:
            with _spinner(title) as show:
                yield show
        else:
            print(f"{title} ...", file=sys.stderr, flush=True)
            yield (lambda line: print(f"  {line}", file=sys.stderr)) if verbose else lambda _: None
        if is_live or verbose or is_level_shown("D"):
            print(
                f"{title}: done in {time.monotonic() - started:.1f} s", file=sys.stderr, flush=True
            )

    return step


@contextlib.contextmanager
def _spinner(title: str) -> Iterator[Callable[[str], None]]:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    latest = Column(no_wrap=True, ratio=1)
    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[line]}", "dim", markup=False, table_column=latest),
        console=Console(stderr=True),
        transient=True,
        expand=True,
    ) as display:
        task = display.add_task(title, total=None, line="")
        yield lambda line: display.update(task, line=line)
