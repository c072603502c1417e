"""Chooses a lock's torch: the project's own, if the vendor has it and the site can run it."""

import re
import urllib.parse
from collections.abc import Callable, Collection
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from ezpz.common.errors import EzpzError
from ezpz.images.recipe import URL_CREDENTIALS, Pin, Recipe, load_recipe, torch_cuda_builds
from ezpz.project.code import PROJECT_FILE
from ezpz.project.config import Project
from ezpz.project.dependencies import (
    marker_applies,
    parse_requirement,
    requirement_name,
    torch_build_of_index,
)
from ezpz.project.tools import ProjectRequirements
from ezpz.project.uv import ResolutionFailed, UvResolver, UvRunner

# MERGED ezpz.images.torch_family
# torch, and the packages that must be built for the very same one.

TORCH_COMPANIONS = ("torchvision", "torchaudio")
# Their first releases name no torch, so a resolver would fall back to those.
COMPANION_MINIMUMS = ("torchvision>=0.15", "torchaudio>=2")
BUNDLED_WITH_TORCH = re.compile(
    r"(pytorch-)?triton(-rocm|-xpu)?|cuda-(bindings|pathfinder|toolkit)|nvidia-(cublas|cudnn|cufft"
    r"|cufile|curand|cusolver|cusparse(lt)?|nccl|nvjitlink|nvshmem|nvtx|cuda-(cupti|nvrtc|runtime))"
    r"(-cu\d+)?"
)


def public_version(version: str) -> str:
    return version.partition("+")[0]


def without_build_suffix(specifier: SpecifierSet) -> SpecifierSet:
    """The vendor chooses the build, so `==2.9.1+cu126` means 2.9.1."""
    return SpecifierSet(",".join(public_version(str(clause)) for clause in specifier))


def use_vendor_builds(
    pins: dict[str, Pin],
    own: Collection[str],
    recipe: Recipe,
    resolver: UvResolver,
    say: Callable[[str], None],
) -> None:
    """PyPI's builds are for its own torch. `own` are the packages that the project compiles."""
    _, plus, build = recipe.torch.partition("+")
    for name in TORCH_COMPANIONS:
        if name not in pins or name in own or pins[name].url:
            continue
        version = public_version(pins[name].version) + plus + build
        if version == pins[name].version:
            continue
        try:
            found, outcome = resolver.find(f"{name}==={version}", recipe.index_to_use), "gave that"
        except ResolutionFailed:
            found, outcome = None, "gave that, as it does not answer"
        if not found:
            raise EzpzError(
                f"torch {recipe.torch} needs {name} {version}, and neither pip's sources nor "
                f"{_shown_index(recipe)} {outcome}; put its wheel in a PIP_FIND_LINKS folder, set "
                f"EZPZ_TORCH_INDEX to a mirror, or list its source under compile in {PROJECT_FILE}"
            )
        pins[name] = found
    if "triton" in pins and "triton" not in own and not pins["triton"].url:
        if recipe.vendor == "cpu":
            say("torch for the CPU has no triton, so PyPI's is taken, whose kernels need a GPU")
        else:  # ROCm's and XPU's have other names, and the same module.
            del pins["triton"]


def _shown_index(recipe: Recipe) -> str:
    return URL_CREDENTIALS.sub("", recipe.index_to_use)


# MERGED ezpz.images.torch_choice
# Chooses a lock's torch: the project's own, if the vendor has it and the site can run it.

_OLDEST = (2, 9)


class _WantedTorch(NamedTuple):
    """The torch that a project's files ask for."""

    versions: SpecifierSet
    build: str = ""
    """As `cu126`."""

    def __str__(self) -> str:
        if not self.build:
            return f"torch{self.versions}"
        is_exact = re.fullmatch(r"==[\w.]+", str(self.versions))
        return f"torch{self.versions}{'+' if is_exact else ' for '}{self.build}"

    def allows(self, torch: str) -> bool:
        version, _, build = torch.partition("+")
        return self.versions.contains(version, True) and self.build in ("", build)


def _vendor_of(torch: str) -> str:
    """PyPI's build, which has no suffix, is for CUDA."""
    suffix = torch.partition("+")[2]
    return next((name for name in ("cpu", "rocm", "xpu") if suffix.startswith(name)), "cuda")


def choose_torch_version(
    project: Project,
    installs: ProjectRequirements,
    old_lock: str,
    uv: UvRunner,
    sites_torch: Callable[[str], str | None],
    say: Callable[[str], None],
) -> tuple[str, str]:
    """Return the torch, and a line for the lock if that is not the one that the project asks for.

    With that line, the choice stays when the project is locked again at another site.
    """
    found = re.search(r"^# torch: (\S+)", old_lock, re.MULTILINE)
    locked = found[1] if found and _vendor_of(found[1]) == project.vendor else None
    resolver = UvResolver(load_recipe(project.vendor, locked), project.python_to_lock, uv)
    wanted = _wanted(project, installs, resolver, say)
    if wanted.build and _vendor_of(f"+{wanted.build}") != project.vendor:
        say(f"the project's torch is for {wanted.build}, and gets the build for {project.vendor}")
        wanted = wanted._replace(build="")
    line = f"# in place of: {wanted}\n"
    if project.torch:
        torch, why = (
            load_recipe(project.vendor, project.torch).torch,
            f"{PROJECT_FILE} sets `torch`",
        )
    elif locked and (wanted.allows(locked) or line in old_lock):
        torch, why = locked, f"ezpz.lock has that; `torch` in {PROJECT_FILE} chooses another"
    elif sites := sites_torch(project.vendor):
        torch, why = load_recipe(project.vendor, sites).torch, "this site or driver needs that"
    else:
        torch, why = _find(project, wanted, installs, uv)
    if wanted.allows(torch):
        return torch, ""
    say(f"the project asks for {wanted}, and gets {torch}, since {why}")
    return torch, "" if project.torch else line


def _wanted(
    project: Project,
    installs: ProjectRequirements,
    resolver: UvResolver,
    say: Callable[[str], None],
) -> _WantedTorch:
    overrides = _torch_lines(project, [one for one in installs.overrides if isinstance(one, str)])
    lines = overrides or _torch_lines(project, [*installs.packages, *installs.constraints])
    clauses: list[str] = []
    for one in filter(None, map(parse_requirement, lines)):
        wheel = re.search(r"/torch-([\w.+]+)-[^/]*\.whl", urllib.parse.unquote(one.url or ""))
        if one.url and not wheel:
            cause = (
                "the project takes torch from a source of its own, and an image has the vendor's"
            )
            if not project.torch:
                raise EzpzError(f"{cause}; choose its version with `torch` in {PROJECT_FILE}")
            say(cause)
        clauses += [f"=={wheel[1]}"] if wheel else map(str, one.specifier)
    builds = [clause.partition("+")[2] for clause in clauses if clause.startswith("==")]
    builds += [torch_build_of_index(one.url) for one in (installs.ties.get("torch"),) if one]
    if lines:
        builds += [torch_build_of_index(one.url) for one in installs.indexes if not one.is_explicit]
    wanted = _WantedTorch(
        without_build_suffix(SpecifierSet(",".join(clauses))), next(filter(None, builds), "")
    )

    pinned, asked = installs.pinned.get("torch"), installs.uv_project
    if pinned and pinned.version and wanted.versions.contains(public_version(pinned.version), True):
        build = pinned.version.partition("+")[2]
        return _WantedTorch(SpecifierSet(f"=={public_version(pinned.version)}"), build)
    # The CPU's torch has one build, so its index need not be in reach.
    if asked and asked.has_source_for_torch and project.vendor != "cpu" and not project.torch:
        usual = Pin(f"torch=={public_version(resolver.recipe.torch)}")
        if pinned := asked.torch(resolver, {"torch": usual}):
            return wanted._replace(build=pinned.version.partition("+")[2])
    return wanted


def _torch_lines(project: Project, lines: list[str]) -> list[str]:
    torchs = (
        one
        for line in lines
        if requirement_name(line) == "torch" and (one := parse_requirement(line))
    )
    return [str(one) for one in torchs if marker_applies(one.marker, project.python_to_lock)]


def _find(
    project: Project, wanted: _WantedTorch, installs: ProjectRequirements, uv: UvRunner
) -> tuple[str, str]:
    """Return the vendor's best torch for the project, and why, if it is not what was wanted."""
    python, usual = project.python_to_lock, load_recipe(project.vendor)
    too_old = f"ezpz needs {_OLDEST[0]}.{_OLDEST[1]} or newer"
    if not _allows_recent(wanted.versions):
        return usual.torch, too_old
    # A pin of torchvision is a pin of torch.
    companions = [
        f"{one.name}{without_build_suffix(one.specifier)}"
        for one in filter(None, map(parse_requirement, installs.packages))
        if one.name.lower() in TORCH_COMPANIONS and marker_applies(one.marker, python)
        if any(clause.operator[0] not in ">!" for clause in one.specifier)
    ]
    version, resolver = public_version(usual.torch), UvResolver(usual, python, uv)
    recent = f"torch{wanted.versions & f'>={_OLDEST[0]}.{_OLDEST[1]}'}"
    if companions and (together := resolver.closure([recent, *companions])):
        version = public_version(together["torch"].version)
    elif not wanted.versions.contains(version):
        if not (best := resolver.find(recent)):
            return usual.torch, f"pip's sources have no such torch for Python {python}"
        version = public_version(best.version)
    own = load_recipe(project.vendor, f"{version}+{wanted.build}".rstrip("+"))
    if own.torch in (usual.torch, *(build.torch for build in torch_cuda_builds())):
        return own.torch, ""
    index = URL_CREDENTIALS.sub("", own.index_to_use)
    try:
        if resolver.find(f"torch==={own.torch}", own.index_to_use):
            return own.torch, ""
        best = resolver.find_only_in(own.index_to_use, recent) if wanted.build else None
        if best and wanted.allows(best.version):
            return best.version, ""
    except ResolutionFailed as error:
        raise EzpzError(
            f"the project asks for torch {own.torch}, and {index} does not answer "
            f"({error.cause}); reach it, set EZPZ_TORCH_INDEX to a mirror, or choose another "
            f"with `torch` in {PROJECT_FILE}"
        ) from None
    return usual.torch, f"neither pip's sources nor {index} has {own.torch}"


def _allows_recent(versions: SpecifierSet) -> bool:
    major, minor = _OLDEST
    releases = (f"{major}.{minor + n}.{patch}" for n in range(40) for patch in range(5))
    named = (clause.version.rstrip(".*") for clause in versions)
    recent = SpecifierSet(f">={major}.{minor}")
    return any(
        versions.contains(one, True) and recent.contains(one, True) for one in (*releases, *named)
    )
