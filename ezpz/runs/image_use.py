"""What recorded and submitted runs need of stored images, when one is removed or exported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.engines import installed_engines
from ezpz.runs.listing import active_runs_using_image
from ezpz.runs.record import records_using_image
from ezpz.runs.rerun import RecordedRun
from ezpz.store import SifImage, Store


def remove_image(store: Store, reference: str, force: bool, env: Mapping[str, str]) -> bool:
    """Remove an image from ezpz's store and the container engines, unless a job or run needs it.

    `force` ignores past runs. Return whether the file stays until another user's job ends.
    """

    def refuse_if_needed(digest: str) -> None:
        for run in active_runs_using_image(digest, env):
            if not (force and run.state == "unknown"):
                state = "may be running" if run.state == "unknown" else f"is {run.state}"
                raise EzpzError(
                    f"the run {run.id}, which {state}, needs that image; wait for its end, or "
                    f"`ezpz runs cancel {run.id}`"
                )
        if records := [] if force else list(records_using_image(store, digest)):
            raise EzpzError(
                f"{len(records)} run record{'s' * (len(records) > 1)} cannot be rerun without that "
                f"image, such as {records[-1]}; export what you want to keep, then add --force"
            )

    tags = set(store.tags())
    if digest := store.remove(reference, refuse_if_needed):
        for engine in installed_engines():
            engine.remove_imported_image(digest, tags - set(store.tags()))
    return any(image.sha256 == digest for image in store.images())


def find_recorded_image(
    store: Store, file: Path, reference: str | None
) -> tuple[SifImage, dict[str, Any]]:
    """Return the image that a run used, and its record. A `reference` must name that very image."""
    run = RecordedRun.open(file)
    if run.imported:
        raise EzpzError(f"{file} came from an archive; pass that archive on, or record a new run")
    digest = (run.record["image"] or {}).get("sha256")
    if not digest:
        raise EzpzError(f"{file} is of a run in no image of the store; run again with --image")
    image = store.resolve(reference or str(run.image_reference()))
    if image.sha256 != digest:
        raise EzpzError(
            f"{file} is of a run in sha256:{digest[:12]}, and {image.name} is "
            f"sha256:{image.sha256[:12]}; leave {image.name} out"
        )
    return image, run.record
