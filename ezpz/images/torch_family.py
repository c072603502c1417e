"""torch, and the packages that must be built for the very same one."""

import re
from collections.abc import Callable, Collection

from packaging.specifiers import SpecifierSet

from ezpz.errors import EzpzError
from ezpz.images.checkout import FILE
from ezpz.images.pins import URL_USER, Pin
from ezpz.images.project.needs import holds, name_in, parse
from ezpz.images.project.pinned import read_pinned
from ezpz.images.project.reading import Project
from ezpz.images.recipe import Recipe, load_recipe
from ezpz.images.resolver import Resolver

COMPANIONS = ("torchvision", "torchaudio")
# Their first releases name no torch, so a resolver would fall back to those.
FLOORS = ("torchvision>=0.15", "torchaudio>=2")
COMES_WITH_TORCH = re.compile(
    r"(pytorch-)?triton(-rocm|-xpu)?|cuda-(bindings|pathfinder|toolkit)|nvidia-(cublas|cudnn|cufft"
    r"|cufile|curand|cusolver|cusparse(lt)?|nccl|nvjitlink|nvshmem|nvtx|cuda-(cupti|nvrtc|runtime))"
    r"(-cu\d+)?"
)

_OLDEST_TORCH = "2.9"


def public(version: str) -> str:
    return version.partition("+")[0]


def without_build(specifier: SpecifierSet) -> SpecifierSet:
    """The vendor chooses the build, so `==2.9.1+cu126` means 2.9.1."""
    return SpecifierSet(",".join(public(str(clause)) for clause in specifier))


def choose_torch(project: Project, sites: str | None, say: Callable[[str], None]) -> str:
    """Return the project's own torch if the vendor has it. `sites` is the one that a site needs."""
    python, default = project.python_to_lock, load_recipe(project.vendor, sites)
    allowed = SpecifierSet()
    for line in (*project.packages, *project.constraints):
        if (one := parse(line)) and name_in(line) == "torch" and holds(one.marker, python):
            allowed &= without_build(one.specifier)
    if project.own_lock and (pinned := read_pinned(project.own_lock, python).get("torch")):
        allowed = SpecifierSet(f"=={public(pinned.version)}")
    if public(default.torch) in allowed:
        return default.torch
    if sites:
        why = "this site or driver needs that"
    elif not (best := Resolver(default, python).find(f"torch{allowed},>={_OLDEST_TORCH}")):
        why = f"ezpz needs {_OLDEST_TORCH} or newer, and there is none such for Python {python}"
    else:
        own = load_recipe(project.vendor, public(best.version))
        if Resolver(own, python).find(f"torch==={own.torch}", own.index_to_use):
            return own.torch
        why = f"neither pip's sources nor {_shown_index(own)} gave {own.torch}"
    say(f"the project asks for torch{allowed}, and gets {default.torch}, since {why}")
    return default.torch


def take_vendors_builds(
    pins: dict[str, Pin],
    own: Collection[str],
    recipe: Recipe,
    resolver: Resolver,
    say: Callable[[str], None],
) -> None:
    """PyPI's builds are for its own torch. `own` are the packages that the project compiles."""
    _, plus, build = recipe.torch.partition("+")
    for name in COMPANIONS:
        if name not in pins or name in own or pins[name].url:
            continue
        version = public(pins[name].version) + plus + build
        if version == pins[name].version:
            continue
        if not (found := resolver.find(f"{name}==={version}", recipe.index_to_use)):
            raise EzpzError(
                f"torch {recipe.torch} needs {name} {version}, and neither pip's sources nor "
                f"{_shown_index(recipe)} gave that; put its wheel in a PIP_FIND_LINKS folder, set "
                f"EZPZ_TORCH_INDEX to a mirror, or list its source under compile in {FILE}"
            )
        pins[name] = found
    if "triton" in pins and "triton" not in own and not pins["triton"].url:
        if recipe.vendor == "cpu":
            say("torch for the CPU has no triton, so PyPI's is taken, whose kernels need a GPU")
        else:  # ROCm's and XPU's have other names, and the same module.
            del pins["triton"]


def _shown_index(recipe: Recipe) -> str:
    return URL_USER.sub("", recipe.index_to_use)
