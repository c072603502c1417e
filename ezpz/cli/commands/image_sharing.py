"""The `ezpz image` commands that check an image and move it between machines."""

import collections
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ezpz.cli.building import warn
from ezpz.cli.options import Engine, Json, Reference, Tag
from ezpz.cli.render.build import build_progress
from ezpz.cli.site_tools import site_scratch, site_tools
from ezpz.cli.words import UsageError
from ezpz.common.errors import EzpzError
from ezpz.common.output import escape_line
from ezpz.engines import find_unsquashfs
from ezpz.engines.base import RegistryTransfer
from ezpz.images.sources import remember_source, tag_for
from ezpz.images.store import Image, Store, check_tag, sha256_of

if TYPE_CHECKING:
    from ezpz.provenance.packing import Pack

_MAX_FILES_SHOWN = 50


def verify(
    reference: Reference,
    content_digest: Annotated[
        str | None, Option(metavar="HEX", help="Also fail unless the contents have this digest.")
    ] = None,
) -> None:
    """Hash an image's file and its contents afresh, and fail if either is not as it should be."""
    from ezpz.images.contents import read_contents

    store = Store()
    image = store.resolve(reference)
    if (found := sha256_of(image.path)) != image.sha256:
        raise EzpzError(
            f"{image.path} has the SHA-256 {found}, not {image.sha256}; "
            "import or pull it again, or build it with --no-cache"
        )
    digest = read_contents(
        image, store.cache, site_scratch(), find_unsquashfs, trust_memo=False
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
    from ezpz.images.contents import changes, describe_changes, read_contents

    store, scratch = Store(), site_scratch()
    old, new = (
        read_contents(store.resolve(name), store.cache, scratch, find_unsquashfs)
        for name in (first, second)
    )
    found = {
        "python_packages": changes(old.python_packages, new.python_packages),
        "system_packages": changes(old.system_packages, new.system_packages),
        "files": changes(old.entries, new.entries),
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
    from ezpz.provenance.archive import checked_pack, write_archive
    from ezpz.provenance.packing import Wishes
    from ezpz.provenance.rerun import Rerun

    if not (reference or record):
        raise UsageError("there is nothing to export; name an image, or give --record")
    if reference and reference.endswith(".json"):
        raise UsageError(f"{reference} is no image; for a run record, write --record {reference}")
    run = Rerun.open(record) if record else None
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
    wishes = Wishes(leave_out or (), allow or (), with_inputs)
    with checked_pack(image, run.record if run else None, wishes) as pack:
        if not dry_run:
            write_archive(image, name, pack, output)
        _list_pack(f"image.sif ({escape_line(name)})", image.size, pack, is_brief=not dry_run)
    if not dry_run:
        print(f"{output}: {output.stat().st_size / 1e6:,.0f} MB")


def _list_pack(image: str, image_size: int, pack: "Pack", is_brief: bool) -> None:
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
    from ezpz.provenance.archive import import_archive

    store = Store()
    before = store.images()
    image, folder = import_archive(file, store, tag, into)
    report_added(image, before, "imported")
    if folder:
        print(f"The record and the code are in {folder}; `ezpz rerun {folder}` runs it again.")


def report_added(image: Image, before: list[Image], state: str) -> None:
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

    store, (found, scratch) = Store(), site_tools(engine)
    check_tag(tag := tag or tag_for(source, store))
    store.require_writable()
    before = store.images()
    image = found.pull(
        store, source, tag, RegistryTransfer(scratch, os.environ, build_progress(False))
    )
    remember_source(source, tag, store)
    report_added(image, before, "pulled")


def push(
    reference: Reference,
    target: Annotated[str, Argument(metavar="TARGET", help="REGISTRY/NAME:TAG.")],
    engine: Engine = None,
) -> None:
    """Send an image to a registry: with Apptainer its very file, else as an OCI image."""

    image, (found, scratch) = Store().resolve(reference), site_tools(engine)
    print(found.push(image, target, RegistryTransfer(scratch, os.environ, build_progress(False))))


def add_to(app: typer.Typer) -> None:
    for name, command, example in (
        ("verify", verify, "ezpz:cpu"),
        ("diff", diff, "paper:v1 paper:v2"),
        ("export", export, "--record run.json -o paper.tar"),
        ("import", import_, "paper.tar"),
        ("pull", pull, "ghcr.io/lab/paper:v1 --tag paper:v1"),
        ("push", push, "paper:v1 ghcr.io/lab/paper:v1"),
    ):
        app.command(name, epilog=f"Example: ezpz image {name} {example}")(command)
