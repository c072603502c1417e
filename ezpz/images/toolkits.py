"""Matches a torch to the CUDA, ROCm or oneAPI that a machine and its fabric are built for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ezpz.cluster.gpus import newest_cuda
from ezpz.cluster.sites.schema import Site
from ezpz.errors import EzpzError
from ezpz.images.recipe import torch_by_toolkit

TOOLKIT_NAMES = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "oneAPI"}


class Match(NamedTuple):
    torch: str
    why: str


def release(vendor: str, version: str) -> str:
    """Return as much of a version as decides what works together."""
    return ".".join(version.split(".")[: 1 if vendor == "cuda" else 2])


def match_torch(vendor: str, site: Site | None, driver: str | None) -> Match | None:
    """Return None where the vendor's default will do. `driver` is NVIDIA's on this machine."""
    known = torch_by_toolkit(vendor)
    match = None
    if site and site.gpus.vendor == vendor and site.gpus.toolkit:
        toolkit = release(vendor, site.gpus.toolkit)
        why = f"{site.name}'s {TOOLKIT_NAMES[vendor]} {toolkit}"
        if toolkit not in known:
            raise EzpzError(
                f"ezpz knows no torch for {why}; name one with --torch, or in ezpz.toml"
            )
        match = Match(known[toolkit], why)
    if vendor == "cuda" and driver and newest_cuda(driver) < 13:
        match = Match(known["12"], f"driver {driver}, which is too old for CUDA 13")
    return match


def toolkit_of(metadata: Mapping[str, Any]) -> str | None:
    """Return the release in one of ezpz's images."""
    vendor, torch = metadata.get("vendor") or "", metadata.get("torch", "")
    if vendor not in TOOLKIT_NAMES:
        return None
    stated = metadata.get("cuda") or metadata.get("oneapi") or torch.partition("+rocm")[2]
    if stated:
        return release(vendor, stated)
    return next((name for name, own in torch_by_toolkit(vendor).items() if own == torch), None)


def mismatch(metadata: Mapping[str, Any], site: Site | None) -> str | None:
    """Say what is wrong with an image's torch at this site."""
    if not (site and site.gpus.toolkit and site.gpus.vendor == metadata.get("vendor")):
        return None
    vendor, has = site.gpus.vendor, toolkit_of(metadata)
    wanted = release(vendor, site.gpus.toolkit)
    if has in (None, wanted):
        return None
    name, torch = TOOLKIT_NAMES[vendor], torch_by_toolkit(vendor).get(wanted)
    remedy = f"build with torch {torch}" if torch else f"build with a torch for {name} {wanted}"
    return (
        f"has {name} {has} and {site.name} has {wanted}, so collectives between nodes may fail "
        f"or give wrong data; {remedy}"
    )
