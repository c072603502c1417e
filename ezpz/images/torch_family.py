"""torch, and the packages that must be built for the very same one."""

import re
from collections.abc import Callable, Collection

from packaging.specifiers import SpecifierSet

from ezpz.common.errors import EzpzError
from ezpz.images.checkout import FILE
from ezpz.images.pins import URL_USER, Pin
from ezpz.images.recipe import Recipe
from ezpz.images.resolver import Resolver, Unresolvable

COMPANIONS = ("torchvision", "torchaudio")
# Their first releases name no torch, so a resolver would fall back to those.
FLOORS = ("torchvision>=0.15", "torchaudio>=2")
COMES_WITH_TORCH = re.compile(
    r"(pytorch-)?triton(-rocm|-xpu)?|cuda-(bindings|pathfinder|toolkit)|nvidia-(cublas|cudnn|cufft"
    r"|cufile|curand|cusolver|cusparse(lt)?|nccl|nvjitlink|nvshmem|nvtx|cuda-(cupti|nvrtc|runtime))"
    r"(-cu\d+)?"
)


def public(version: str) -> str:
    return version.partition("+")[0]


def without_build(specifier: SpecifierSet) -> SpecifierSet:
    """The vendor chooses the build, so `==2.9.1+cu126` means 2.9.1."""
    return SpecifierSet(",".join(public(str(clause)) for clause in specifier))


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
        try:
            found, outcome = resolver.find(f"{name}==={version}", recipe.index_to_use), "gave that"
        except Unresolvable:
            found, outcome = None, "gave that, as it does not answer"
        if not found:
            raise EzpzError(
                f"torch {recipe.torch} needs {name} {version}, and neither pip's sources nor "
                f"{_shown_index(recipe)} {outcome}; put its wheel in a PIP_FIND_LINKS folder, set "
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
