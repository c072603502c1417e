"""Carries out `ezpz yeet` and `ezpz tar-env`, and reports how they went."""

import collections
import contextlib
import dataclasses
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.allocation import discover_allocation, find_image_stage_dir
from ezpz.cluster.hosts import compress_hostlist, summarize_host_errors
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.files import atomic_write
from ezpz.common.output import print_json, print_result, say
from ezpz.control.gathering import HostResults
from ezpz.control.remote_calls import call_on_hosts, hosts_with_launcher
from ezpz.store import Store, expand_user
from ezpz.yeet import sources
from ezpz.yeet.broadcast import broadcast_progress, broadcast_to_hosts
from ezpz.yeet.destination import FAILED_NODES_FILE, list_or_clean_images, staged_path
from ezpz.yeet.sources import FolderSource


@dataclasses.dataclass(frozen=True)
class YeetOptions:
    """The options of `ezpz yeet`, and the user's environment."""

    destination: Path | None
    hostfile: Path | None
    launcher: str | None
    via: str
    verify: bool
    compress: bool
    follow_links: bool
    min_nodes: int | None
    min_fraction: float | None
    dry_run: bool
    as_json: bool
    site: str | None
    env: Mapping[str, str]


def _say(text: str) -> None:
    say(text, "yeet")


def run_yeet_command(name: str | None, options: YeetOptions) -> None:
    """Broadcast an image, a path, or by default the active environment, and print the result."""
    started = time.monotonic()
    allocation = discover_allocation(options.env, options.hostfile, options.site)
    hosts, group = allocation.hosts, hosts_with_launcher(allocation, options.launcher, _say)
    needed = _nodes_needed(len(hosts), options)
    destination = options.destination and expand_user(options.destination)
    name = name or str(sources.require_active_python_env(options.env))
    path, store, stage_dir = expand_user(name), Store(), find_image_stage_dir(allocation)
    image = store.resolve(name) if _names_image(path, destination) else None
    if image and destination:
        raise UsageError("an image goes to the node cache, not to --dst; set EZPZ_STAGE_DIR")
    target = (
        staged_path(stage_dir, image.sha256)
        if image
        else sources.copy_kind_and_target(path, destination)[1]
    )
    if python := sources.venv_python_on_shared_fs(path):
        _say(
            f"warning: this venv's Python stays at {python}, so every rank will still load it "
            "and its standard library from there; an image or a conda environment has its own"
        )
    facts: dict[str, Any] = {"source": name, "path": str(target), "hosts": list(hosts)}
    if options.dry_run:
        summary = f"{name} to {target} on {compress_hostlist(hosts)}"
        print_result(json.dumps(facts, indent=2) if options.as_json else summary)
        return

    with contextlib.ExitStack() as stack:
        if image:
            source, task = sources.prepare_image_copy(
                image.path, image.sha256, store.cache, stage_dir, options.verify
            )
        else:
            how = (options.compress, options.verify, options.follow_links)
            source, task = stack.enter_context(sources.prepare_path_copy(path, destination, *how))
        for link, outside in task.outside_links:
            if Path(outside).is_dir():
                _say(f"{link} stays a link to {outside}; --follow-links copies that folder too")
        show = stack.enter_context(broadcast_progress(task.size, len(hosts)))
        results = broadcast_to_hosts(source, task, group, use_mpi=options.via == "mpi", show=show)
    receipts = results.final_reports
    facts |= {
        "via": "tcp" if results.mpi_failure else options.via,
        "bytes": task.size,
        "bytes_read": source.bytes_read,
        "seconds": round(time.monotonic() - started, 3),
        "succeeded": [host for host in hosts if host in results.done],
        "warm": [host for host in hosts if host in receipts and receipts[host].was_warm],
        "received": {host: receipt.size for host, receipt in receipts.items()},
        "reused": {host: receipt.reused for host, receipt in receipts.items() if receipt.reused},
        "slow": results.slow,
        "failed": results.failed,
    }
    print_result(json.dumps(facts, indent=2) if options.as_json else _summary(facts))
    _conclude(hosts, results, needed, target if task.kind == "folder" else target.parent)


def _nodes_needed(hosts: int, options: YeetOptions) -> int:
    share = 1 if options.min_fraction is None else options.min_fraction
    needed = options.min_nodes or max(1, math.ceil(round(share * hosts, 9)))
    if needed > hosts:
        raise EzpzError(f"--min-success-nodes {needed} exceeds the {hosts} hosts; lower it")
    return needed


def _names_image(path: Path, dst: Path | None) -> bool:
    if path.exists():
        return path.suffix == ".sif" and path.is_file() and dst is None
    return "/" not in str(path) and (":" in path.name or Store().find(path.name) is not None)


def _summary(facts: dict[str, Any]) -> str:
    warm = f", {len(facts['warm'])} of which had it already" if facts["warm"] else ""
    return (
        f"{facts['path']} ({facts['bytes'] / 1e6:,.1f} MB) is on {len(facts['succeeded'])} of "
        f"{len(facts['hosts'])} nodes{warm}, after {facts['seconds']:.1f} s"
    )


def _conclude(hosts: Sequence[str], results: HostResults, needed: int, folder: Path) -> None:
    failures = summarize_host_errors(hosts, results.failed)
    if len(results.done) < needed:
        raise EzpzError(f"{len(results.done)} nodes succeeded and {needed} must: {failures}")
    is_writable = folder.is_dir() and os.access(folder, os.W_OK)
    file = (folder if is_writable else Path.cwd()) / FAILED_NODES_FILE
    if results.failed:
        with atomic_write(file) as partial:  # This replaces a link, and leaves its target alone.
            partial.write_text("".join(f"{host}\n" for host in hosts if host in results.failures))
        _say(f"going on without {failures} (listed in {file})")
    else:
        with contextlib.suppress(OSError):  # An earlier run's.
            (folder / FAILED_NODES_FILE).unlink()


def show_or_clean_node_caches(clean: bool, options: YeetOptions) -> None:
    """Print the container images cached on each node's disk. `clean` removes those not in use."""
    allocation = discover_allocation(options.env, options.hostfile, options.site)
    group = hosts_with_launcher(allocation, options.launcher, _say)
    stage_dir = find_image_stage_dir(allocation)
    results = call_on_hosts(group, list_or_clean_images, stage_dir, clean and not options.dry_run)
    caches = results.return_values_of(group.hosts)
    if options.as_json:
        print_json({"images": caches, "failed": results.failed})
    else:
        names = {image.sha256: image.name for image in Store().images() if image.is_tagged}
        rows = collections.defaultdict(list)
        for host, entries in caches.items():
            for entry in entries:
                rows[entry["sha256"], round(entry["bytes"] / 1e6), entry["state"]].append(host)
        for (digest, megabytes, state), hosts in rows.items():
            name, where = names.get(digest, "-"), compress_hostlist(hosts)
            print_result(f"{digest[:12]}  {name:<16} {megabytes:>7,} MB  {state:<8} {where}")
        if not rows:
            print_result(f"No images are staged on {compress_hostlist(caches)}.")
    if results.failed:
        raise EzpzError(summarize_host_errors(group.hosts, results.failed))


def pack_environment(env: Mapping[str, str]) -> None:
    """Pack the active venv or conda environment as a .tar.gz, and print its path."""
    environment = sources.require_active_python_env(env).absolute()
    name = f"{environment.name}.tar.gz"
    places = [folder / name for folder in (environment.parent, Path("/tmp"), Path.cwd())]
    # Anyone can write to /tmp, and an environment is code.
    mine = (file for file in places if file.is_file() and file.stat().st_uid == os.getuid())
    if archive := next(mine, None):
        if newer := sources.find_file_newer_than_archive(environment, archive):
            raise EzpzError(
                f"{archive} is older than the environment's {newer}; delete it, and run again"
            )
        _say("this archive exists already; delete it to pack the environment again")
    else:
        archive = places[0]
        with atomic_write(archive) as partial:
            FolderSource(environment.resolve(), top=environment.name).compress_to(partial, level=3)
    print_result(archive)
