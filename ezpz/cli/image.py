"""`ezpz image`."""

import collections
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ezpz.cli.building import build_image, build_progress, warn
from ezpz.cli.options import Base, CommandGroup, Engine, Json, Reference, Site, Tag, use_site
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.output import escape_line
from ezpz.engines import find_unsquashfs, installed_engines
from ezpz.engines.base import RegistryTransfer
from ezpz.engines.site_tools import (
    find_engine_and_scratch,
    site_scratch_folder,
    torch_version_for_site,
)
from ezpz.images.recipe import TORCH_VERSION
from ezpz.store import (
    SifImage,
    Store,
    check_image_tag,
    record_registry_source,
    sha256_of,
    tag_for_registry_image,
)

if TYPE_CHECKING:
    from ezpz.runs.export import ArchiveContents


# MERGED ezpz.cli.commands.image_sharing
# The `ezpz image` commands that check an image and move it between machines.

_MAX_FILES_SHOWN = 50


def verify(
    reference: Reference,
    content_digest: Annotated[
        str | None, Option(metavar="HEX", help="Also fail unless the contents have this digest.")
    ] = None,
) -> None:
    """Hash an image's file and its contents afresh, and fail if either is not as it should be."""
    from ezpz.images.contents import read_image_contents

    store = Store()
    image = store.resolve(reference)
    if (found := sha256_of(image.path)) != image.sha256:
        raise EzpzError(
            f"{image.path} has the SHA-256 {found}, not {image.sha256}; "
            "import or pull it again, or build it with --no-cache"
        )
    digest = read_image_contents(
        image, store.cache, site_scratch_folder(), find_unsquashfs, trust_memo=False
    ).digest
    if content_digest is not None and digest != content_digest.strip().lower().removeprefix(
        "sha256:"
    ):
        raise EzpzError(
            f"{image.name} has the content digest {digest}, not {content_digest}; "
            "`ezpz image diff` shows how two images differ"
        )
    print(f"{image.name} is sound\nsha256          {image.sha256}\ncontent_digest  {digest}")


def diff(
    first: Annotated[str, Argument(metavar="A")],
    second: Annotated[str, Argument(metavar="B")],
    as_json: Json = False,
) -> None:
    """Show how two images differ: their packages and files. Exits with 1 if their contents do."""
    from ezpz.images.contents import describe_changes, diff_mappings, read_image_contents

    store, scratch = Store(), site_scratch_folder()
    old, new = (
        read_image_contents(store.resolve(name), store.cache, scratch, find_unsquashfs)
        for name in (first, second)
    )
    found = {
        "python_packages": diff_mappings(old.python_packages, new.python_packages),
        "system_packages": diff_mappings(old.system_packages, new.system_packages),
        "files": diff_mappings(old.entries, new.entries),
    }
    if as_json:
        print(json.dumps(found, indent=2))
    elif not (files := found.pop("files")):
        print("The contents are the same.")
    else:
        for title, changed in found.items():
            for line in describe_changes(changed):
                print(f"{title.partition('_')[0]:<8}{escape_line(line)}")
        for path, (before, after) in list(files.items())[:_MAX_FILES_SHOWN]:
            verb = "changed" if before and after else "added" if after else "removed"
            print(f"{verb:<8}{json.dumps(path)[1:-1]}")
        more = "; --json lists them all" if len(files) > _MAX_FILES_SHOWN else ""
        print(f"{len(files):,} paths differ{more}")
    raise typer.Exit(int(old.entries != new.entries))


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
        Option(
            metavar="FILE", help="Pack it, though it is private or may hold a secret. Repeatable."
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List every file; write nothing.")] = False,
) -> None:
    """Pack an image into one archive, as for Zenodo."""
    from ezpz.runs.archive import collect_archive_contents, write_archive
    from ezpz.runs.export import ExportOptions
    from ezpz.runs.rerun import RecordedRun

    if not (reference or record):
        raise UsageError("there is nothing to export; name an image, or give --record")
    if reference and reference.endswith(".json"):
        raise UsageError(f"{reference} is no image; for a run record, write --record {reference}")
    run = RecordedRun.open(record) if record else None
    if run and run.imported:
        raise EzpzError(f"{record} came from an archive; pass that archive on, or record a new run")
    store, recorded = Store(), run and (run.record["image"] or {}).get("sha256")
    if run and not recorded:
        raise EzpzError(f"{record} is of a run in no image of the store; run again with --image")
    image = store.resolve(reference or str(run and run.image()))
    if recorded and image.sha256 != recorded:
        raise EzpzError(
            f"{record} is of a run in sha256:{recorded[:12]}, and {image.name} is "
            f"sha256:{image.sha256[:12]}; leave {image.name} out"
        )
    name = run.record["image"]["name"] if run else image.name
    output = output or Path(Path(name).name.removesuffix(".sif").replace(":", "-") + ".tar")
    if output.exists() and not dry_run:
        raise EzpzError(f"{output} exists; remove it, or choose another --output")
    wishes = ExportOptions(leave_out or (), allow or (), with_inputs)
    with collect_archive_contents(image, run.record if run else None, wishes) as pack:
        if not dry_run:
            write_archive(image, name, pack, output)
        _list_pack(f"image.sif ({escape_line(name)})", image.size, pack, is_brief=not dry_run)
    if not dry_run:
        print(f"{output}: {output.stat().st_size / 1e6:,.0f} MB")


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
        print(f"{sum(own):>15,}  {escape_line(name)}{count}")
    for lacking in pack.to_fetch:
        print(f"A reader must fetch {escape_line(lacking)}")
    for text in pack.warnings:
        warn(text)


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

    store = Store()
    before = store.images()
    image, folder = import_archive(file, store, tag, into)
    report_added(image, before, "imported")
    if folder:
        print(f"The record and the code are in {folder}; `ezpz rerun {folder}` runs it again.")


def report_added(image: SifImage, before: list[SifImage], state: str) -> None:
    print(f"{image.name} {state}: {image.size / 1e6:,.0f} MB, {image.path}")
    for old in before:
        if old.name == image.name and old.sha256 != image.sha256:
            print(
                f"Its earlier image stays in the store as {old.sha256[:12]}; "
                f"`ezpz image tag {old.sha256[:12]} {old.name}` gives it the name back."
            )


def pull(
    source: Annotated[str, Argument(metavar="SOURCE", help="REGISTRY/NAME:TAG.")],
    tag: Tag = None,
    engine: Engine = None,
) -> None:
    """Fetch an image from a registry into the store."""

    store, (found, scratch) = Store(), find_engine_and_scratch(engine)
    check_image_tag(tag := tag or tag_for_registry_image(source, store))
    store.require_writable()
    before = store.images()
    image = found.pull(
        store, source, tag, RegistryTransfer(scratch, os.environ, build_progress(False))
    )
    record_registry_source(source, tag, store)
    report_added(image, before, "pulled")


def push(
    reference: Reference,
    target: Annotated[str, Argument(metavar="TARGET", help="REGISTRY/NAME:TAG.")],
    engine: Engine = None,
) -> None:
    """Send an image to a registry: with Apptainer its very file, else as an OCI image."""

    image, (found, scratch) = Store().resolve(reference), find_engine_and_scratch(engine)
    print(found.push(image, target, RegistryTransfer(scratch, os.environ, build_progress(False))))


def _add_sharing_commands(app: typer.Typer) -> None:
    for name, command, example in (
        ("verify", verify, "ezpz:cpu"),
        ("diff", diff, "paper:v1 paper:v2"),
        ("export", export, "--record run.json -o paper.tar"),
        ("import", import_, "paper.tar"),
        ("pull", pull, "ghcr.io/lab/paper:v1 --tag paper:v1"),
        ("push", push, "paper:v1 ghcr.io/lab/paper:v1"),
    ):
        app.command(name, epilog=f"Example: ezpz image {name} {example}")(command)


# MERGED ezpz.cli.commands.image
# `ezpz image`.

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
    from ezpz.images.build import BuildRequest
    from ezpz.project.config import find_project

    if torch and not re.fullmatch(TORCH_VERSION, torch, re.ASCII):
        raise UsageError(f"--torch {torch} is no whole version; write it as 2.13.0 or 2.13.0+cu126")
    use_site(site)
    what, before = vendor or find_project(), Store().images()
    if vendor:
        torch = torch or torch_version_for_site(vendor)
    order = BuildRequest(
        what, tag, base, compression, freeze, not no_cache, keeps_base=not vendor, torch=torch
    )
    image, built = build_image(order, engine, verbose)
    report_added(image, before, "built" if built else "is up to date")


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
    from ezpz.images.contents import read_image_contents

    store = Store()
    facts = (image := store.resolve(reference)).describe()
    if as_json:
        try:
            contents = read_image_contents(
                image, store.cache, site_scratch_folder(), find_unsquashfs
            )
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
    check_image_tag(tag)
    image, before = (store := Store()).resolve(reference), store.images()
    if image.sha256 not in {one.sha256 for one in before}:
        raise EzpzError(f"{reference} is not in {store.home}; export it, and import it here")
    report_added(store.tag(image.sha256, tag), before, "tagged")


@app.command(epilog="Example: ezpz image rm ezpz:cpu")
def rm(
    reference: Annotated[str, Argument(metavar="REF", help="NAME:TAG, or a digest.")],
    force: Annotated[
        bool, Option("--force", "-f", help="Remove it though run records need it for a rerun.")
    ] = False,
) -> None:
    """Remove an image from the store, unless a queued or running job needs it."""
    from ezpz.runs.listing import active_runs_using_image
    from ezpz.runs.record import records_using_image

    tags = {*(store := Store()).tags()}

    def keep_if_needed(digest: str) -> None:
        for run in active_runs_using_image(digest):
            if not (force and run.state == "unknown"):
                state = "may be running" if run.state == "unknown" else f"is {run.state}"
                raise EzpzError(
                    f"the run {run.id}, which {state}, needs that image; wait for its end, or "
                    f"`ezpz runs cancel {run.id}`"
                )
        if not force and (records := list(records_using_image(store, digest))):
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
    _add_sharing_commands(app)
    root.add_typer(app, name="image")
