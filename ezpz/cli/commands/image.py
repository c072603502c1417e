"""`ezpz image`."""

import json
import re
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli.building import build_image, warn
from ezpz.cli.commands import image_sharing
from ezpz.cli.options import Base, Engine, Json, Reference, Site
from ezpz.cli.root import Commands
from ezpz.cli.site_tools import site_scratch, sites_torch, use_site
from ezpz.cli.words import UsageError
from ezpz.common.errors import EzpzError
from ezpz.common.output import escape_line
from ezpz.engines import find_unsquashfs, installed_engines
from ezpz.images.recipe import TORCH_VERSION
from ezpz.images.store import Store, check_tag

app = typer.Typer(
    help="Build and look after the images in the store (EZPZ_HOME).",
    epilog="Example: ezpz image build cpu",
    cls=Commands,
    no_args_is_help=True,
)


@app.command(epilog="Example: ezpz image build cpu --base debootstrap")
def build(
    vendor: Annotated[
        str | None,
        Argument(metavar="[VENDOR]", help="cpu, cuda, rocm or xpu. Default: ezpz.toml's project."),
    ] = None,
    base: Base = None,
    tag: Annotated[
        str | None, Option(metavar="NAME:TAG", help="Default: ezpz:VENDOR, or PROJECT:VENDOR.")
    ] = None,
    torch: Annotated[
        str | None,
        Option(metavar="VERSION", help="As 2.13.0+cu126. Default: what suits the site and driver."),
    ] = None,
    site: Site = None,
    freeze: Annotated[
        bool, Option("--freeze", help="Bake the project's code in, where it is otherwise live.")
    ] = False,
    compression: Annotated[
        str | None,
        Option(
            metavar="zstd|gzip",
            help="gzip also runs on Apptainer before 1.4. Default: zstd, if this engine reads it.",
        ),
    ] = None,
    engine: Engine = None,
    no_cache: Annotated[
        bool, Option("--no-cache", help="Fetch the base and install everything again.")
    ] = False,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Show every step's output.")] = False,
) -> None:
    """Build an image with Python, torch, MPI and this ezpz."""
    from ezpz.images.build import Order
    from ezpz.images.project.reading import find_project

    if torch and not re.fullmatch(TORCH_VERSION, torch, re.ASCII):
        raise UsageError(f"--torch {torch} is no whole version; write it as 2.13.0 or 2.13.0+cu126")
    use_site(site)
    what, before = vendor or find_project(), Store().images()
    if vendor:
        torch = torch or sites_torch(vendor)
    order = Order(
        what, tag, base, compression, freeze, not no_cache, keeps_base=not vendor, torch=torch
    )
    image, built = build_image(order, engine, verbose)
    image_sharing.report_added(image, before, "built" if built else "is up to date")


@app.command("list", epilog="Example: ezpz image list --json")
def list_images(as_json: Json = False) -> None:
    """List the images in the store."""
    store = Store()
    for home in store.unreadable_homes:
        warn(f"skipped: {home} cannot be read; check EZPZ_SHARED_HOMES")
    stores = (store, *store.shared)
    images = [image for one in stores for image in one.images(lambda why: warn(f"skipped: {why}"))]
    if as_json:
        print(json.dumps([image.describe() for image in images], indent=2))
        return
    if not images:
        print(f"No images in {store.home}; `ezpz image build cpu` builds one.")
        return
    rows = [["NAME", "VENDOR", "SHA256", "SIZE", "CREATED"]]
    for image in images:
        name = image.name if image.is_tagged else "(untagged)"
        size, created = f"{image.size / 1e6:,.0f} MB", image.metadata.get("created", "-")
        rows.append(
            [*map(escape_line, (name, image.vendor or "-", image.sha256[:12], size, created))]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@app.command(epilog="Example: ezpz image inspect ezpz:cpu --json")
def inspect(reference: Reference, as_json: Json = False) -> None:
    """Show an image's file, digests and recipe. The first --json reads the whole image."""
    from ezpz.images.contents import read_contents

    store = Store()
    facts = (image := store.resolve(reference)).describe()
    if as_json:
        try:
            contents = read_contents(image, store.cache, site_scratch(), find_unsquashfs)
        except EzpzError as error:
            warn(f"no content_digest: {error}")
            facts |= dict.fromkeys(("content_digest", "python_packages", "system_packages"))
        else:
            facts["content_digest"] = contents.digest
            facts["python_packages"] = contents.python_packages
            facts["system_packages"] = contents.system_packages
        print(json.dumps(facts, indent=2))
    else:
        for name, value in facts.items():
            print(escape_line(f"{name:<12} {'-' if value is None else value}"))


@app.command("tag", epilog="Example: ezpz image tag 3f2a9c41d07b paper:v1")
def give_tag(reference: Reference, tag: Annotated[str, Argument(metavar="NAME:TAG")]) -> None:
    """Give an image of the store a name, or one more."""
    check_tag(tag)
    image, before = (store := Store()).resolve(reference), store.images()
    if image.sha256 not in {one.sha256 for one in before}:
        raise EzpzError(f"{reference} is not in {store.home}; export it, and import it here")
    image_sharing.report_added(store.tag(image.sha256, tag), before, "tagged")


@app.command(epilog="Example: ezpz image rm ezpz:cpu")
def rm(
    reference: Annotated[str, Argument(metavar="REF", help="NAME:TAG, or a digest.")],
    force: Annotated[
        bool, Option("--force", "-f", help="Remove it though run records need it for a rerun.")
    ] = False,
) -> None:
    """Remove an image from the store, unless a queued or running job needs it."""
    from ezpz.launch.submit.listing import runs_needing
    from ezpz.provenance.reading import records_naming

    tags = {*(store := Store()).tags()}

    def keep_if_needed(digest: str) -> None:
        for run in runs_needing(digest):
            if not (force and run.state == "unknown"):
                state = "may be running" if run.state == "unknown" else f"is {run.state}"
                raise EzpzError(
                    f"the run {run.id}, which {state}, needs that image; wait for its end, or "
                    f"`ezpz runs cancel {run.id}`"
                )
        if not force and (records := list(records_naming(store, digest))):
            raise EzpzError(
                f"{len(records)} run record{'s' * (len(records) > 1)} cannot be rerun without that "
                f"image, such as {records[-1]}; export what you want to keep, then add --force"
            )

    if digest := store.remove(reference, keep_if_needed):
        for engine in installed_engines():
            engine.forget(digest, tags - {*store.tags()})
    is_in_use = digest and any(image.sha256 == digest for image in store.images())
    print(
        f"Removed {reference}"
        + ("; its file goes when the job that uses it ends" if is_in_use else "")
    )


def add_to(root: typer.Typer) -> None:
    image_sharing.add_to(app)
    root.add_typer(app, name="image")
