"""On a node, links a fabric recipe's host libraries into the container, with what they need."""

import re
from collections.abc import Sequence
from pathlib import Path

from ezpz.engines.base import ContainerEntry
from ezpz.node import FABRIC_FOLDER, GPU_RUNTIME_LIBRARIES
from ezpz.node.container import run_sh_in_container

# This is what ldd does, which an image may lack. The loader only lists, and runs nothing.
_RESOLVE = """
export LD_LIBRARY_PATH="$1${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" LC_ALL=C
shift
for name; do LD_TRACE_LOADED_OBJECTS=1 LD_PRELOAD=$name /bin/sh -c : 2>&1; done
"""
# ROCm's wheels have no version in a file's name, only in the name that the file gives itself.
_IN_WHEELS = """
python=$(command -v python3) && top=${python%/bin/*} || exit 0
for name; do
  for site in "$top"/lib/python3*/*-packages "$top"/local/lib/python3*/*-packages; do
    for file in "$site"/nvidia/*/lib/$name "$site"/_rocm_sdk*/lib/$name "$site"/torch/lib/$name; do
      [ -e "$file" ] && echo "$name $file" && continue 3
    done
    file=$site/torch/lib/${name%%.so*}.so
    grep -qsF "$name" "$file" && echo "$name $file" && continue 2
  done
done
"""
_NOT_FOUND = re.compile(r"(\S+) => not found|([^\s/]+): version `(\S+)' not found")
_UNLOADABLE = re.compile(r"object '(\S+)' from LD_PRELOAD cannot be preloaded \((.*?)\)")
_ANY_CUDA_RUNTIME = "libcudart.so.[0-9][0-9]"


def link_fabric_libraries(
    folder: Path, entry: ContainerEntry, needed: Sequence[str], bound: Sequence[str]
) -> list[str]:
    """Link the host's network libraries into `folder/lib`. Return what the container still lacks.

    A dependency is linked only if the image lacks it: the host's OpenSSL or zlib must not replace
    the image's.
    """
    links = folder / "lib"
    links.mkdir()
    wanted = {*needed} & {*bound}
    while True:
        for name in wanted:
            (links / name).symlink_to(f"{FABRIC_FOLDER}/{name}")
        output = run_sh_in_container(folder, entry, _RESOLVE, str(links), *needed).stdout
        lacking = {absent or old: version for absent, old, version in _NOT_FOUND.findall(output)}
        wanted = {name for name in lacking.keys() & {*bound} if not (links / name).is_symlink()}
        if not wanted:
            break

    # torch has loaded what its wheels hold before it opens a plugin.
    absent = (name for name, version in lacking.items() if not version)
    runtimes = [name for name in absent if name.startswith(GPU_RUNTIME_LIBRARIES)]
    listing = run_sh_in_container(folder, entry, _IN_WHEELS, *runtimes, _ANY_CUDA_RUNTIME).stdout
    in_wheels = dict(line.partition(" ")[::2] for line in listing.splitlines())
    if _ANY_CUDA_RUNTIME in in_wheels and not (links / "libcudart.so").is_symlink():
        # libfabric opens this name, which someone else's image may lack.
        (links / "libcudart.so").symlink_to(in_wheels[_ANY_CUDA_RUNTIME])
    broken = [
        name if "cannot open" in why else f"a sound {name} ({why})"
        for name, why in _UNLOADABLE.findall(output)
    ]
    return broken + sorted(
        f"{name} with {version}" if version else name
        for name, version in lacking.items()
        if name not in in_wheels
    )
