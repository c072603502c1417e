"""`ezpz image`: builds, lists, checks, shares and removes images."""

import collections
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ezpz import store as stores
from ezpz.cli.options import Base, CommandGroup, Engine, Json, Reference, Site, Tag
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.output import escape_one_line, print_json, print_result, warn
from ezpz.engines import find_unsquashfs, site_tools
from ezpz.engines.base import PushPullSettings
from ezpz.engines.building import build_image, make_build_progress_display
from ezpz.images import contents
from ezpz.images.recipe import TORCH_VERSION
from ezpz.store import SifImage, Store, check_image_tag

if TYPE_CHECKING:
    from ezpz.runs.export import ArchiveContents

_MAX_FILES_SHOWN = 50

app = typer.Typer(
    help="Build and look after the images in the store (EZPZ_HOME).",
    epilog="Example: ezpz image build cpu",
    cls=CommandGroup,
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
        bool, Option("--freeze", help="Copy the project's code into the image.")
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
    from ezpz.images.build import BuildRequest
    from ezpz.project.config import find_project

    if torch and not re.fullmatch(TORCH_VERSION, torch, re.ASCII):
        raise UsageError(f"--torch {torch} is no whole version; write it as 2.13.0 or 2.13.0+cu126")
    site_tools.set_site_env_var(site)
    what, before = vendor or find_project(os.environ), Store(env=os.environ).images()
    if vendor:
        torch = torch or site_tools.torch_version_for_site(vendor)
    request = BuildRequest(
        what, tag, base, compression, freeze, not no_cache, keeps_base=not vendor, torch=torch
    )
    image, built = build_image(request, engine, verbose, os.environ)
    _report_added(image, before, "built" if built else "is up to date")


@app.command("list", epilog="Example: ezpz image list --json")
def list_images(as_json: Json = False) -> None:
    """List the images in the store."""
    store = Store(env=os.environ)
    for home in store.unreadable_homes:
        warn(f"skipped: {home} cannot be read; check EZPZ_SHARED_HOMES")
    homes = (store, *store.shared)
    images = [image for one in homes for image in one.images(lambda why: warn(f"skipped: {why}"))]
    if as_json:
        print_json([image.inspect_facts() for image in images])
        return
    if not images:
        print_result(f"No images in {store.home}; `ezpz image build cpu` builds one.")
        return
    rows = [["NAME", "VENDOR", "SHA256", "SIZE", "CREATED"]]
    for image in images:
        name = image.name if image.is_tagged else "(untagged)"
        size, created = f"{image.size / 1e6:,.0f} MB", image.metadata.get("created", "-")
        cells = (name, image.vendor or "-", image.sha256[:12], size, created)
        rows.append(list(map(escape_one_line, cells)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_result("  ".join(map(str.ljust, row, widths)).rstrip())


@app.command(epilog="Example: ezpz image inspect ezpz:cpu --json")
def inspect(reference: Reference, as_json: Json = False) -> None:
    """Show an image's file, digests and recipe. The first --json reads the whole image."""
    image = Store(env=os.environ).resolve(reference)
    facts = image.inspect_facts()
    if not as_json:
        for name, value in facts.items():
            print_result(escape_one_line(f"{name:<12} {'-' if value is None else value}"))
        return
    facts |= {"content_digest": None, "python_packages": None, "system_packages": None}
    try:
        found = _read_contents(image)
        facts.update(content_digest=found.digest, python_packages=found.python_packages)
        facts.update(system_packages=found.system_packages)
    except EzpzError as error:
        warn(f"no content_digest: {error}")
    print_json(facts)


def _read_contents(image: SifImage, use_cache: bool = True) -> contents.ImageFileIndex:
    cache, scratch = Store(env=os.environ).cache, site_tools.site_scratch_folder()
    return contents.index_image_files(image, cache, scratch, find_unsquashfs, use_cache)


@app.command("tag", epilog="Example: ezpz image tag 3f2a9c41d07b paper:v1")
def tag_image(reference: Reference, tag: Annotated[str, Argument(metavar="NAME:TAG")]) -> None:
    """Give a stored image a name, in addition to any that it has."""
    check_image_tag(tag)
    store = Store(env=os.environ)
    image, before = store.resolve(reference), store.images()
    if image.sha256 not in {one.sha256 for one in before}:
        raise EzpzError(f"{reference} is not in {store.home}; export it, and import it here")
    _report_added(store.tag(image.sha256, tag), before, "tagged")


@app.command(epilog="Example: ezpz image rm ezpz:cpu")
def rm(
    reference: Annotated[str, Argument(metavar="REF", help="NAME:TAG, or a digest.")],
    force: Annotated[
        bool, Option("--force", "-f", help="Remove it though run records need it for a rerun.")
    ] = False,
) -> None:
    """Remove an image from the store, unless a queued or running job needs it."""
    from ezpz.runs.image_use import remove_image

    is_leased = remove_image(Store(env=os.environ), reference, force, os.environ)
    note = "; its file goes when the job that uses it ends" if is_leased else ""
    print_result(f"Removed {reference}{note}")


@app.command(epilog="Example: ezpz image verify ezpz:cpu")
def verify(
    reference: Reference,
    content_digest: Annotated[
        str | None, Option(metavar="HEX", help="Also fail unless the contents have this digest.")
    ] = None,
) -> None:
    """Hash an image's file and its contents again, and fail if either has changed."""
    image = Store(env=os.environ).resolve(reference)
    image.verify()
    digest = _read_contents(image, use_cache=False).digest
    expected = digest if content_digest is None else content_digest.strip().lower()
    if digest != expected.removeprefix("sha256:"):
        raise EzpzError(
            f"{image.name} has the content digest {digest}, not {content_digest}; "
            "`ezpz image diff` shows how two images differ"
        )
    print_result(f"{image.name} is sound\nsha256          {image.sha256}\ncontent_digest  {digest}")


@app.command(epilog="Example: ezpz image diff paper:v1 paper:v2")
def diff(
    first: Annotated[str, Argument(metavar="A")],
    second: Annotated[str, Argument(metavar="B")],
    as_json: Json = False,
) -> None:
    """Show how two images differ: their packages and files. Exits with 1 if their contents do."""
    old, new = (_read_contents(Store(env=os.environ).resolve(name)) for name in (first, second))
    found = old.diff(new)
    if as_json:
        print_json(found)
    elif not (files := found.pop("files")):
        print_result("The contents are the same.")
    else:
        for title, changed in found.items():
            for line in contents.describe_changes(changed):
                print_result(f"{title.partition('_')[0]:<8}{escape_one_line(line)}")
        for path, (before, after) in list(files.items())[:_MAX_FILES_SHOWN]:
            verb = "changed" if before and after else "added" if after else "removed"
            print_result(f"{verb:<8}{json.dumps(path)[1:-1]}")
        more = "; --json lists them all" if len(files) > _MAX_FILES_SHOWN else ""
        print_result(f"{len(files):,} paths differ{more}")
    raise typer.Exit(int(old.entries != new.entries))


@app.command(epilog="Example: ezpz image export --record run.json -o paper.tar")
def export(
    reference: Annotated[
        str | None, Argument(metavar="[REF]", help="Default: the record's image.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Default: NAME.tar.")
    ] = None,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Add this run's record, code and metrics.")
    ] = None,
    with_inputs: Annotated[
        bool, Option("--with-inputs", help="Also pack the data files that the record lists.")
    ] = False,
    leave_out: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Go without this file, folder or pattern. Repeatable."),
    ] = None,
    allow: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Pack it, even if private or secret. Repeatable."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List every file; write nothing.")] = False,
) -> None:
    """Pack an image, and optionally a run, into one archive to publish, as on Zenodo."""
    from ezpz.runs.archive import collect_archive_contents, write_image_archive
    from ezpz.runs.export import ExportOptions
    from ezpz.runs.image_use import find_recorded_image

    if not (reference or record):
        raise UsageError("there is nothing to export; name an image, or give --record")
    if reference and reference.endswith(".json"):
        raise UsageError(f"{reference} is no image; for a run record, write --record {reference}")
    store = Store(env=os.environ)
    if record:
        image, run = find_recorded_image(store, record, reference)
    else:
        image, run = store.resolve(str(reference)), None
    name = run["image"]["name"] if run else image.name
    output = output or Path(Path(name).name.removesuffix(".sif").replace(":", "-") + ".tar")
    if output.exists() and not dry_run:
        raise EzpzError(f"{output} exists; remove it, or choose another --output")
    options = ExportOptions(leave_out or (), allow or (), with_inputs)
    with collect_archive_contents(image, run, options, os.environ) as pack:
        if not dry_run:
            write_image_archive(image, name, pack, output)
        _list_pack(f"image.sif ({escape_one_line(name)})", image.size, pack, is_brief=not dry_run)
    if not dry_run:
        print_result(f"{output}: {output.stat().st_size / 1e6:,.0f} MB")


def _list_pack(image: str, image_size: int, pack: "ArchiveContents", is_brief: bool) -> None:
    sizes = {name: path.stat().st_size for name, path in pack.files.items()}
    sizes |= {f"{name} -> {target}": 0 for name, target in pack.links.items()}
    rows = collections.defaultdict(list)
    is_folded = is_brief and len(sizes) > _MAX_FILES_SHOWN
    for name, size in sorted(sizes.items()):
        parts = name.partition(" -> ")[0].split("/")
        rows["/".join(parts[:2]) + "/" if is_folded and len(parts) > 2 else name].append(size)
    for name, own in {image: [image_size], **rows}.items():
        count = f" ({len(own):,} files; --dry-run lists them)" if name.endswith("/") else ""
        print_result(f"{sum(own):>15,}  {escape_one_line(name)}{count}")
    for lacking in pack.to_fetch:
        print_result(f"A reader must fetch {escape_one_line(lacking)}")
    for text in pack.warnings:
        warn(text)


@app.command("import", epilog="Example: ezpz image import paper.tar")
def import_(
    file: Annotated[Path, Argument(metavar="FILE", help="An archive from `ezpz image export`.")],
    tag: Tag = None,
    into: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new folder for its record and code. Default: its name."),
    ] = None,
) -> None:
    """Check an archive, add its image to the store, and unpack its record and code."""
    from ezpz.runs.archive import import_archive

    store = Store(env=os.environ)
    before = store.images()
    image, folder = import_archive(file, store, tag, into)
    _report_added(image, before, "imported")
    if folder:
        hint = f"`ezpz rerun {folder}` runs it again"
        print_result(f"The record and the code are in {folder}; {hint}.")


def _report_added(image: SifImage, before: list[SifImage], state: str) -> None:
    print_result(f"{image.name} {state}: {image.size / 1e6:,.0f} MB, {image.path}")
    for old in before:
        if old.name == image.name and old.sha256 != image.sha256:
            print_result(
                f"Its earlier image stays in the store as {old.sha256[:12]}; "
                f"`ezpz image tag {old.sha256[:12]} {old.name}` gives it the name back."
            )


@app.command(epilog="Example: ezpz image pull ghcr.io/lab/paper:v1 --tag paper:v1")
def pull(
    source: Annotated[str, Argument(metavar="SOURCE", help="REGISTRY/NAME:TAG.")],
    tag: Tag = None,
    engine: Engine = None,
) -> None:
    """Fetch an image from a registry into the store."""
    store = Store(env=os.environ)
    found, scratch = site_tools.find_engine_and_scratch(engine)
    tag = tag or stores.tag_for_registry_image(source, store)
    check_image_tag(tag)
    store.require_writable()
    before = store.images()
    transfer = PushPullSettings(scratch, os.environ, make_build_progress_display(False))
    image = found.pull(store, source, tag, transfer)
    stores.record_registry_source(source, tag, store)
    _report_added(image, before, "pulled")


@app.command(epilog="Example: ezpz image push paper:v1 ghcr.io/lab/paper:v1")
def push(
    reference: Reference,
    target: Annotated[str, Argument(metavar="TARGET", help="REGISTRY/NAME:TAG.")],
    engine: Engine = None,
) -> None:
    """Send an image to a registry: as a SIF file with Apptainer, else as an OCI image."""
    image = Store(env=os.environ).resolve(reference)
    found, scratch = site_tools.find_engine_and_scratch(engine)
    transfer = PushPullSettings(scratch, os.environ, make_build_progress_display(False))
    print_result(found.push(image, target, transfer))


def register_commands(root: typer.Typer) -> None:
    """Add `ezpz image` and its subcommands to the CLI."""
    root.add_typer(app, name="image")
