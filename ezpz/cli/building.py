"""Runs a build for the commands that need one."""

import sys
from typing import TYPE_CHECKING

from ezpz.cli.render.build import build_progress
from ezpz.cli.site_tools import site_tools
from ezpz.control.signals import unwind_on_signals
from ezpz.images.store import Image, Store

if TYPE_CHECKING:
    from ezpz.images.build import Order


def warn(text: str) -> None:
    print(f"ezpz: warning: {text}", file=sys.stderr)


def build_image(order: "Order", engine: str | None, verbose: bool = False) -> tuple[Image, bool]:
    """Return the image, and whether it had to be built."""
    from ezpz.images.build import Build
    from ezpz.yeet.sources import ImageSource

    unwind_on_signals()
    build = Build(store := Store(), order)
    found, scratch = site_tools(engine)
    image, is_new = build.run(found.open_builder, scratch, build_progress(verbose), warn)
    ImageSource(image.path, image.sha256, store.cache).manifest()
    return image, is_new
