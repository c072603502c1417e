"""Builds images and locks projects at this site, with its container engine, proxy and GPUs.

The modules that build and lock are slow to import, so each function imports only what it needs.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ezpz.common.errors import EzpzError
from ezpz.common.output import is_log_level_shown, print_to_stderr, say, warn
from ezpz.common.processes import raise_on_termination_signals
from ezpz.engines import site_tools
from ezpz.images.recipe import load_recipe
from ezpz.store import SifImage, Store

if TYPE_CHECKING:
    from ezpz.images.build import BuildRequest
    from ezpz.images.steps import BuildProgress
    from ezpz.project.config import Project


def ensure_project_image(
    engine: str | None, site: str | None, dry_run: bool = False, env: Mapping[str, str] = os.environ
) -> str:
    """Return the name of the project's container image, updating it and ezpz.lock if need be."""
    from ezpz.project.config import find_project

    if site:
        site_tools.set_site_env_var(site)
    if dry_run:
        tag = find_project(env).tag
        if not Store(env=env).find(tag):
            raise EzpzError(f"a dry run builds nothing, and {tag} is not built; `ezpz image build`")
        return tag
    request = project_build_request(env)
    if image := find_current_project_image(request, env):
        return image.name
    say("building this project's image")
    return build_image(request, engine, env=env)[0].name


def project_build_request(env: Mapping[str, str] = os.environ) -> "BuildRequest":
    """Return the settings for building the project's image, after updating a stale ezpz.lock."""
    from ezpz.images.build import BuildRequest
    from ezpz.project.config import find_project
    from ezpz.project.lock import StaleLockError, read_lock, verify_local_hashes

    project = find_project(env)
    try:
        lock = read_lock(project)
        verify_local_hashes(project, lock)
        if lock.header_value("format") in ("1", "2") and project.tool not in (None, "pip"):
            warn(f"ezpz.lock was made without asking {project.tool}; `ezpz lock` asks it")
    except StaleLockError:
        say(f"locking {project.name}'s packages")
        lock_project(project, env)
    base = None if project.base else env.get("EZPZ_BASE")
    return BuildRequest(project, base=base, keeps_base=True, keeps_earlier_base=True)


def find_current_project_image(
    request: "BuildRequest", env: Mapping[str, str] = os.environ
) -> SifImage | None:
    """Return a project's built image if it is up to date, whatever base image or engine made it."""
    from ezpz.project.config import Project
    from ezpz.project.lock import hash_image_inputs, read_lock

    project = request.what
    assert isinstance(project, Project) and not request.freeze
    if not (image := Store(env=env).find(project.tag)):
        return None
    sources = hash_image_inputs(project, read_lock(project), env, frozen=None)
    return image if image.metadata.get("sources") == sources else None


def lock_project(project: "Project", env: Mapping[str, str], upgrade: bool = False) -> bool:
    """Write a project's ezpz.lock with a torch that suits this site. Return whether it changed."""
    from ezpz.project.locking import write_lock

    site_tools.use_site_proxy()
    return write_lock(project, env, upgrade, site_torch=site_tools.torch_version_for_site, say=say)


def build_image(
    request: "BuildRequest",
    engine: str | None,
    verbose: bool = False,
    env: Mapping[str, str] = os.environ,
) -> tuple[SifImage, bool]:
    """Build a missing or stale image into ezpz's image store. Return it, and whether it is new."""
    from ezpz.images.build import ImageBuild
    from ezpz.project.config import Project
    from ezpz.project.image import ProjectImageBuild
    from ezpz.yeet.sources import ImageSource

    raise_on_termination_signals()
    store = Store(env=env)
    if isinstance(request.what, Project):
        build: ImageBuild = ProjectImageBuild(store, request, request.what, env)
    elif request.freeze:
        remedy = "leave the vendor out, beside an ezpz.toml"
        raise EzpzError(f"--freeze bakes in a project's code; {remedy}")
    else:
        build = ImageBuild(store, request, load_recipe(str(request.what), request.torch))
    found, scratch = site_tools.find_engine_and_scratch(engine)
    site = site_tools.use_site_proxy()
    flags = site.container.flags if site and site.container.engine in ("", found.name) else ()
    open_builder = functools.partial(found.open_builder, site_flags=flags)
    image, is_new = build.run(open_builder, scratch, make_build_progress_display(verbose))
    ImageSource(image.path, image.sha256, store.cache).chunk_digests()  # Cached for broadcasts.
    return image, is_new


def build_cpu_image(base: str | None, engine: str | None) -> str:
    """Build a CPU-only image of the project, or `ezpz:cpu` outside one. Return the image's name."""
    from ezpz.images.build import BuildRequest
    from ezpz.project.code import find_project_root
    from ezpz.project.config import find_project
    from ezpz.project.locking import lock_project_for_cpu

    if not find_project_root(Path.cwd()):
        return build_image(BuildRequest("cpu", base=base, keeps_base=True), engine)[0].name
    project, store = find_project(), Store()
    locks = store.cache / f"locks-{os.getuid()}"  # Each user's own, like any project's lock.
    store.make_folder(locks)
    twin = lock_project_for_cpu(project, locks, os.environ)
    if len(twin.compile) < len(project.compile):
        left_out = ", ".join(project.compile)
        warn(f"the CPU image leaves out {left_out}, compiled for {project.vendor}")
    return build_image(BuildRequest(twin, base=base, keeps_base=True), engine)[0].name


def make_build_progress_display(verbose: bool) -> "BuildProgress":
    """Return the display of a build's steps: a spinner on a terminal, and plain lines in a log."""

    @contextlib.contextmanager
    def step(title: str) -> Iterator[Callable[[str], None]]:
        started = time.monotonic()
        is_live = sys.stderr.isatty() and not verbose
        if is_live:
            with _spinner(title) as show:
                yield show
        else:
            print_to_stderr(f"{title} ...")
            yield (lambda line: print_to_stderr(f"  {line}")) if verbose else lambda _: None
        if is_live or verbose or is_log_level_shown("D"):
            print_to_stderr(f"{title}: done in {time.monotonic() - started:.1f} s")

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
