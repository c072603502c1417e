"""Base images: works out what `--base` names, and fetches it in a form that the engine reads."""

import getpass
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from typing import Literal, NamedTuple

from ezpz.common.commands import find_program, run_command
from ezpz.common.errors import EzpzError
from ezpz.common.text import read_text
from ezpz.images.recipe import CONTAINERS_DIR
from ezpz.images.steps import StepRunner
from ezpz.store import Store, expand_user, sha256_of

REGISTRY_REMEDY = (
    "check the name and https_proxy; with no registry in reach, "
    "use --base debootstrap, or set EZPZ_BASE=debootstrap"
)
_DEBIAN_RELEASE = "bookworm"
_OTHER_BASES = "or use another base, such as the default registry image or --base FILE.tar"
_FILE_NAME = re.compile(r"^[./~]|\.(sif|tar|tgz|tar\.\w+)$")
_TRANSPORT = re.compile(r"\w+://|(docker-daemon|docker-archive|oci-archive|oci):")

_FileKind = Literal["docker-archive", "oci-archive", "sif", "tarball"]
# "gone" is a file or a local image of which only the hash is known.
_Kind = _FileKind | Literal["uri", "docker", "podman", "debootstrap", "gone"]


class BaseImage(NamedTuple):
    """The base of a container image: an image in a registry or a local engine, or a file."""

    kind: _Kind
    source: str  # A URI, the name of an image in an engine, or a path.
    identity: str  # Recorded in the image, and part of the layer's cache key. Never a path.

    def fetch(self, runner: StepRunner, engine: str) -> "BaseImage":
        """Return this base image, first saved to a file if `engine` cannot read it where it is."""
        file = runner.folder / "base.tar"
        if self.kind == "gone":
            raise EzpzError(
                f"the plain image was built on a file or local image ({self.identity[:19]}), "
                "and no layer of it is cached; name it again with --base"
            )
        if self.kind == "debootstrap":
            _bootstrap_debian(runner, file)
            return BaseImage("tarball", str(file), self.identity)
        if self.kind in ("docker", "podman") and not engine.startswith(self.kind):
            program = find_program(self.kind) or self.kind
            runner.run([program, "save", "--output", file, self.source])
            return BaseImage("docker-archive", str(file), self.identity)
        return self


def parse_base_image(text: str, store: Store) -> BaseImage:
    """Return the base image that `--base` names. Local images are tried before a registry."""
    if text == "debootstrap":
        return BaseImage("debootstrap", "", f"debootstrap:{_DEBIAN_RELEASE}")
    if image := store.find(text):
        return BaseImage("sif", str(image.path), f"sha256:{image.sha256}")
    if expand_user(text).is_file():
        return _base_from_file(expand_user(text).resolve())
    transport, _, rest = text.partition(":")
    is_archive = transport in ("docker-archive", "oci-archive")
    if is_archive and Path(rest).is_file():
        return _base_from_file(Path(rest).resolve())
    if is_archive or (_FILE_NAME.search(text) and not _TRANSPORT.match(text)):
        raise EzpzError(f"the base {text} is not a file; name a tarball, a .sif or an image")
    if image_id := _local_image_id("docker", text):
        return BaseImage("docker", image_id, image_id)
    if image_id := _local_image_id("podman", text):
        return BaseImage("podman", image_id, f"sha256:{image_id}")
    if transport == "ezpz":  # In a registry, that name belongs to someone else.
        raise EzpzError(f"the store has no image {text}; see `ezpz image list`")
    source = text if _TRANSPORT.match(text) else f"docker://{text}"
    return BaseImage("uri", source, source)


def base_image_from_metadata(identity: str) -> BaseImage:
    """Return the base image named in a built image's metadata. A bare hash cannot be fetched."""
    if identity.startswith("sha256:"):
        return BaseImage("gone", "", identity)
    kind: _Kind = "debootstrap" if identity.startswith("debootstrap") else "uri"
    return BaseImage(kind, identity, identity)


def _base_from_file(path: Path) -> BaseImage:
    identity = f"sha256:{sha256_of(path)}"
    if path.suffix == ".sif":
        return BaseImage("sif", str(path), identity)
    names: set[str] = set()
    if tarfile.is_tarfile(path):  # tar itself also reads zstd, which tarfile does not.
        try:
            with tarfile.open(path) as archive:
                names = {name.removeprefix("./") for name in archive.getnames()}
        except (tarfile.TarError, EOFError) as error:
            raise EzpzError(f"the base {path} is damaged ({error}); copy it again") from None
    if "manifest.json" in names:
        return BaseImage("docker-archive", str(path), identity)
    if "oci-layout" in names:
        return BaseImage("oci-archive", str(path), identity)
    if names and not any(name.partition("/")[0] == "etc" for name in names):
        raise EzpzError(f"{path} has no /etc; name a tarball of a root file system")
    return BaseImage("tarball", str(path), identity)


def _local_image_id(engine: str, name: str) -> str:
    if not (program := find_program(engine)):
        return ""
    argv = [program, "image", "inspect", "--format={{.Id}}", "--"]
    try:
        return run_command([*argv, name.removeprefix("docker-daemon:")], timeout=20).stdout.strip()
    except subprocess.TimeoutExpired:
        return ""


def _bootstrap_debian(runner: StepRunner, tarball: Path) -> None:
    def unmet(need: str) -> EzpzError:
        return EzpzError(f"--base debootstrap needs {need}, {_OTHER_BASES}")

    # Ordinary users have no sbin on their PATH.
    tool = find_program("mmdebstrap", "debootstrap") or shutil.which("/usr/sbin/debootstrap")
    if not tool:
        raise unmet("mmdebstrap or debootstrap; install one")
    if os.getuid() != 0:
        user, ranges = getpass.getuser(), Path("/etc/subuid")
        owners = re.findall(r"^[^:]+", read_text(ranges), re.MULTILINE) if ranges.exists() else []
        if user not in owners:  # mmdebstrap does not look for the uid.
            cause = f"root or a subuid range, and /etc/subuid has none for {user}"
            raise unmet(f"{cause}; ask an administrator for one")
        if not find_program("newuidmap"):
            raise unmet("root or newuidmap; install uidmap")
    remedy = f"check this machine's route to Debian's mirrors (http_proxy), {_OTHER_BASES}"
    runner.run(["sh", CONTAINERS_DIR / "bootstrap.sh", tool, _DEBIAN_RELEASE, tarball], remedy)
