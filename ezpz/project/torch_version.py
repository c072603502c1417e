"""Chooses a lock's torch, and the builds of torchvision and torchaudio that go with it.

The project gets the torch that it asks for, if the vendor has it and the site can run it.
"""

import re
import urllib.parse
from collections.abc import Callable, Collection
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ezpz.common.errors import EzpzError
from ezpz.images import recipe as recipes
from ezpz.images.recipe import PinnedPackage, Pins, load_recipe, without_credentials
from ezpz.project import dependencies as deps
from ezpz.project.lock import ProjectLock
from ezpz.project.tools import ProjectRequirements
from ezpz.project.uv import ResolutionFailed, ResolutionRules, UvResolver

TORCH_COMPANIONS = ("torchvision", "torchaudio")  # Each release is built for exactly one torch.
BUNDLED_WITH_TORCH = re.compile(
    r"(pytorch-)?triton(-rocm|-xpu)?|cuda-(bindings|pathfinder|toolkit)|nvidia-(cublas|cudnn|cufft"
    r"|cufile|curand|cusolver|cusparse(lt)?|nccl|nvjitlink|nvshmem|nvtx|cuda-(cupti|nvrtc|runtime))"
    r"(-cu\d+)?"
)
_OLDEST_TORCH = "2.9"
_AskSite = Callable[[str], str | None]  # Gives the torch that this site needs for a vendor.
_Say = Callable[[str], None]


def public_version(version: str) -> str:
    """Return a version without its build suffix: 2.9.1+cu126 becomes 2.9.1."""
    return version.partition("+")[0]


def strip_local_version(versions: SpecifierSet) -> SpecifierSet:
    """Return a version specifier without build suffixes: ==2.9.1+cu126 becomes ==2.9.1."""
    return SpecifierSet(",".join(public_version(str(clause)) for clause in versions))


class _WantedTorch(NamedTuple):
    """The torch that a project's files ask for."""

    versions: SpecifierSet
    build: str = ""  # Such as cu126.

    def __str__(self) -> str:
        if not self.build:
            return f"torch{self.versions}"
        is_exact = re.fullmatch(r"==[\w.]+", str(self.versions))
        return f"torch{self.versions}{'+' if is_exact else ' for '}{self.build}"

    def allows(self, torch: str) -> bool:
        version, _, build = torch.partition("+")
        return self.versions.contains(version, True) and self.build in ("", build)


def choose_torch_version(
    required: ProjectRequirements, old: ProjectLock, site_torch: _AskSite, say: _Say
) -> tuple[str, str]:
    """Return the torch version for ezpz.lock, and a comment for it if the project wants another.

    With that comment in the `old` lock, the choice stays when it is locked on another cluster.
    """
    project = required.project
    old_torch = old.header_value("torch")
    locked = old_torch if _vendor_of(old_torch) == project.vendor else ""
    resolver = UvResolver(load_recipe(project.vendor, locked), project.python_to_lock, required.uv)
    wanted = _wanted_torch(required, resolver, say)
    if wanted.build and _vendor_of(f"+{wanted.build}") != project.vendor:
        say(f"the project's torch is for {wanted.build}, and gets the build for {project.vendor}")
        wanted = wanted._replace(build="")
    line = f"# in place of: {wanted}\n"
    if project.torch:
        torch, why = load_recipe(project.vendor, project.torch).torch, "ezpz.toml sets `torch`"
    elif locked and (wanted.allows(locked) or line in old.text):
        torch, why = locked, "ezpz.lock has that; `torch` in ezpz.toml chooses another"
    elif for_site := site_torch(project.vendor):
        torch, why = load_recipe(project.vendor, for_site).torch, "this site or driver needs that"
    else:
        torch, why = _find_best_torch(wanted, required)
    if wanted.allows(torch):
        return torch, ""
    say(f"the project asks for {wanted}, and gets {torch}, since {why}")
    return torch, "" if project.torch else line


def _vendor_of(torch: str) -> str:
    suffix = torch.partition("+")[2]  # PyPI's build has none, and is for CUDA.
    return next((name for name in ("cpu", "rocm", "xpu") if suffix.startswith(name)), "cuda")


def _requirements_for(names: Collection[str], lines: list[str], python: str) -> list[Requirement]:
    found = (Requirement(line) for line in lines if deps.requirement_name(line) in names)
    return [one for one in found if deps.marker_applies(one.marker, python)]


def _wanted_torch(required: ProjectRequirements, resolver: UvResolver, say: _Say) -> _WantedTorch:
    project = required.project
    overrides = [line for line in required.overrides if isinstance(line, str)]
    requirements = _requirements_for(["torch"], overrides, resolver.python)
    if not requirements:
        lines = [*required.packages, *required.constraints]
        requirements = _requirements_for(["torch"], lines, resolver.python)
    clauses: list[str] = []
    for one in requirements:
        wheel = re.search(r"/torch-([\w.+]+)-[^/]*\.whl", urllib.parse.unquote(one.url or ""))
        if one.url and not wheel:
            cause = "the project takes torch from a source of its own"
            cause += ", and an image has the vendor's"
            if not project.torch:
                raise EzpzError(f"{cause}; choose its version with `torch` in ezpz.toml")
            say(cause)
        clauses += [f"=={wheel[1]}"] if wheel else map(str, one.specifier)
    builds = [clause.partition("+")[2] for clause in clauses if clause.startswith("==")]
    if "torch" in required.ties:
        builds.append(_build_in_index(required.ties["torch"].url))
    if requirements:
        builds += [_build_in_index(one.url) for one in required.indexes if not one.is_explicit]
    versions = strip_local_version(SpecifierSet(",".join(clauses)))

    locked, uv_project = required.locked.get("torch"), required.uv_project
    if locked and locked.version and versions.contains(public_version(locked.version), True):
        version, _, build = locked.version.partition("+")
        return _WantedTorch(SpecifierSet(f"=={version}"), build)
    # The CPU's torch has one build, so its index need not be in reach.
    if uv_project and uv_project.has_torch_source and project.vendor != "cpu" and not project.torch:
        usual = PinnedPackage(f"torch=={public_version(resolver.recipe.torch)}")
        if found := uv_project.resolve(resolver, {"torch": usual}, "--no-deps", {}).get("torch"):
            return _WantedTorch(versions, found.version.partition("+")[2])
    return _WantedTorch(versions, next(filter(None, builds), ""))


def _build_in_index(url: str) -> str:
    """Return the build of torch, such as cu126, that one of PyTorch's own indexes holds."""
    found = re.search(r"/whl/(cpu|xpu|cu\d+|rocm[\d.]+)(/|$)", url)
    return found[1] if found and deps.is_pytorch_index(url) else ""


def _find_best_torch(wanted: _WantedTorch, required: ProjectRequirements) -> tuple[str, str]:
    """Return the vendor's best torch for the project, and why, if it is not what was wanted."""
    python, usual = required.project.python_to_lock, load_recipe(required.project.vendor)
    candidates = [f"2.{minor}.{patch}" for minor in range(50) for patch in range(5)]
    candidates += (clause.version.rstrip(".*") for clause in wanted.versions)
    recent = wanted.versions & f">={_OLDEST_TORCH}"
    if not any(recent.contains(one, True) for one in candidates):
        return usual.torch, f"ezpz needs {_OLDEST_TORCH} or newer"
    companions = [  # An upper limit on torchvision is also one on torch.
        f"{one.name}{strip_local_version(one.specifier)}"
        for one in _requirements_for(TORCH_COMPANIONS, required.packages, python)
        if any(clause.operator[0] not in ">!" for clause in one.specifier)
    ]
    version, resolver = public_version(usual.torch), UvResolver(usual, python, required.uv)
    supported = f"torch{recent}"
    together = (
        resolver.all_dependencies([supported, *companions], ResolutionRules()) if companions else {}
    )
    if together:
        version = public_version(together["torch"].version)
    elif not wanted.versions.contains(version):
        if not (best := resolver.pin_package(supported)):
            return usual.torch, f"pip's sources have no such torch for Python {python}"
        version = public_version(best.version)
    recipe = load_recipe(usual.vendor, f"{version}+{wanted.build}".rstrip("+"))
    if recipe.torch in (usual.torch, *(build.torch for build in recipes.torch_cuda_builds())):
        return recipe.torch, ""
    index = recipe.torch_index_url(required.uv.env)
    try:
        if resolver.pin_package(f"torch==={recipe.torch}", index):
            return recipe.torch, ""
        best = resolver.find_in_index(index, supported) if wanted.build else None
        if best and wanted.allows(best.version):
            return best.version, ""
    except ResolutionFailed as error:
        raise EzpzError(
            f"the project asks for torch {recipe.torch}, and {without_credentials(index)} does not "
            f"answer ({error.cause}); reach it, set EZPZ_TORCH_INDEX to a mirror, or choose "
            "another with `torch` in ezpz.toml"
        ) from None
    return usual.torch, f"neither pip's sources nor {without_credentials(index)} has {recipe.torch}"


def match_pins_to_torch(pins: Pins, compiled: set[str], resolver: UvResolver, say: _Say) -> None:
    """Replace PyPI's torchvision, torchaudio and triton with the builds for the image's torch."""
    recipe, index = resolver.recipe, resolver.recipe.torch_index_url(resolver.uv.env)
    from_index = {name for name, pin in pins.items() if not pin.url and name not in compiled}
    _, plus, build = recipe.torch.partition("+")
    for name in (one for one in TORCH_COMPANIONS if one in from_index):
        version = public_version(pins[name].version) + plus + build
        if version == pins[name].version:
            continue
        try:
            found, outcome = resolver.pin_package(f"{name}==={version}", index), "gave that"
        except ResolutionFailed:
            found, outcome = None, "gave that, as it does not answer"
        if not found:
            raise EzpzError(
                f"torch {recipe.torch} needs {name} {version}, and neither pip's sources nor "
                f"{without_credentials(index)} {outcome}; put its wheel in a PIP_FIND_LINKS "
                "folder, set EZPZ_TORCH_INDEX to a mirror, or list its source under compile in "
                "ezpz.toml"
            )
        pins[name] = found
    if "triton" in from_index and recipe.vendor == "cpu":
        say("torch for the CPU has no triton, so PyPI's is taken, whose kernels need a GPU")
    elif "triton" in from_index:  # A GPU's torch brings the same module, perhaps by another name.
        del pins["triton"]
