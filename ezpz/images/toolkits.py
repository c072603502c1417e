"""Matches a torch version to the GPU toolkit (CUDA, ROCm or oneAPI) and the GPUs of a site."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ezpz.cluster.gpus import NodeGpus, supports_gpu_architecture
from ezpz.cluster.sites.schema import Site
from ezpz.common.errors import EzpzError
from ezpz.images.recipe import torch_by_toolkit, torch_cuda_builds

TOOLKIT_NAMES = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "oneAPI"}


class SiteTorchChoice(NamedTuple):
    """A torch version that a cluster needs in place of ezpz's default, and the reason."""

    torch: str
    why: str


def trim_toolkit_version(vendor: str, version: str) -> str:
    """Return the part of a CUDA, ROCm or oneAPI version that decides compatibility."""
    return ".".join(version.split(".")[: 1 if vendor == "cuda" else 2])


def match_torch_to_site(vendor: str, site: Site | None, gpus: NodeGpus) -> SiteTorchChoice | None:
    """Return the torch that a cluster's GPUs and toolkit need, or None if the default will do."""
    known = torch_by_toolkit(vendor)
    match = None
    if site and site.gpus.vendor == vendor and site.gpus.toolkit:
        toolkit = trim_toolkit_version(vendor, site.gpus.toolkit)
        why = f"{site.name}'s {TOOLKIT_NAMES[vendor]} {toolkit}"
        if toolkit not in known:
            remedy = "name one with --torch, or in ezpz.toml"
            raise EzpzError(f"ezpz knows no torch for {why}; {remedy}")
        match = SiteTorchChoice(known[toolkit], why)
    if vendor == "cuda" == gpus.vendor:
        usual = match.torch if match else torch_cuda_builds()[0].torch
        torch = cuda_torch_for_gpus(gpus, usual)
        if torch and torch != usual:
            generations = f"{' and '.join(gpus.architectures)} GPUs" if gpus.architectures else ""
            driver = gpus.driver_version_text if gpus.newest_cuda else ""
            match = SiteTorchChoice(torch, " with ".join(filter(None, [generations, driver])))
    return match


def cuda_torch_for_gpus(gpus: NodeGpus, preferred: str = "") -> str | None:
    """Return the CUDA build of torch that suits this driver and most of these GPUs, if any does.

    Among equals, one with the same CUDA as `preferred` wins.
    """
    builds = torch_cuda_builds()
    preferred_cuda = next((build.cuda for build in builds if build.torch == preferred), None)
    scores, wanted = {}, gpus.architectures
    for build in builds:
        served = sum(supports_gpu_architecture(build.architectures, one) for one in wanted)
        if build.cuda <= (gpus.newest_cuda or build.cuda) and (served or not wanted):
            scores[build.torch] = (served, build.cuda == preferred_cuda)
    return max(scores, key=scores.__getitem__, default=None)


def image_toolkit_release(metadata: Mapping[str, Any]) -> str | None:
    """Return the release of CUDA, ROCm or oneAPI in one of ezpz's images, given its metadata."""
    vendor, torch = metadata.get("vendor") or "", metadata.get("torch", "")
    if vendor not in TOOLKIT_NAMES:
        return None
    stated = metadata.get("cuda") or metadata.get("oneapi") or torch.partition("+rocm")[2]
    if stated:
        return trim_toolkit_version(vendor, stated)
    return next((name for name, own in torch_by_toolkit(vendor).items() if own == torch), None)


def describe_toolkit_mismatch(metadata: Mapping[str, Any], site: Site | None) -> str | None:
    """Return a warning if an image's CUDA, ROCm or oneAPI release differs from the cluster's."""
    if not (site and site.gpus.toolkit and site.gpus.vendor == metadata.get("vendor")):
        return None
    vendor, has = site.gpus.vendor, image_toolkit_release(metadata)
    wanted = trim_toolkit_version(vendor, site.gpus.toolkit)
    if has in (None, wanted):
        return None
    name, torch = TOOLKIT_NAMES[vendor], torch_by_toolkit(vendor).get(wanted)
    remedy = f"build with torch {torch}" if torch else f"build with a torch for {name} {wanted}"
    return (
        f"has {name} {has} and {site.name} has {wanted}, so collectives between nodes may fail "
        f"or give wrong data; {remedy}"
    )
