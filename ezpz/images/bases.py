"""What `--base` can name."""

import getpass
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from typing import Literal, NamedTuple

from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError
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


class BaseImage(NamedTuple):
    kind: Literal[
        "uri",
        "docker",
        "podman",
        "docker-archive",
        "oci-archive",
        "sif",
        "tarball",
        "debootstrap",
        "gone",
    ]
    source: str
    """A URI, the name of an image in an engine, or a path."""
    identity: str
    """What the image records as its base, and the layer cache is keyed by. Never a path."""

    def fetch(self, commands: StepRunner, engine: str) -> "BaseImage":
        """Return the same base, as a file if `engine` cannot read it where it is."""
        file = commands.folder / "base.tar"
        if self.kind == "gone":
            raise EzpzError(
                f"the plain image was built on a file or local image ({self.identity[:19]}), "
                "and no layer of it is cached; name it again with --base"
            )
        if self.kind == "debootstrap":
            _bootstrap(commands, file)
            return BaseImage("tarball", str(file), self.identity)
        if self.kind in ("docker", "podman") and not engine.startswith(self.kind):
            commands.run(
                [find_program(self.kind) or self.kind, "save", "--output", file, self.source]
            )
            return BaseImage("docker-archive", str(file), self.identity)
        return self


def _bootstrap(commands: StepRunner, tarball: Path) -> None:
    # Ordinary users have no sbin on their PATH.
    tool = find_program("mmdebstrap", "debootstrap") or shutil.which("/usr/sbin/debootstrap")
    if not tool:
        raise EzpzError(
            f"--base debootstrap needs mmdebstrap or debootstrap; install one, {_OTHER_BASES}"
        )
    if os.getuid() != 0:
        _require_subuid_range()
    commands.run(
        ["sh", CONTAINERS_DIR / "bootstrap.sh", tool, _DEBIAN_RELEASE, tarball],
        f"check this machine's route to Debian's mirrors (http_proxy), {_OTHER_BASES}",
    )


def _require_subuid_range() -> None:
    user, ranges = getpass.getuser(), Path("/etc/subuid")
    owners = re.findall(r"^[^:]+", ranges.read_text(), re.MULTILINE) if ranges.exists() else []
    if user not in owners:  # mmdebstrap does not look for the uid.
        raise EzpzError(
            f"--base debootstrap needs root or a subuid range, and /etc/subuid has none for "
            f"{user}; ask an administrator for one, {_OTHER_BASES}"
        )
    if not find_program("newuidmap"):
        raise EzpzError(
            f"--base debootstrap needs root or newuidmap; install uidmap, {_OTHER_BASES}"
        )


def parse_base_image(text: str, store: Store) -> BaseImage:
    if text == "debootstrap":
        return BaseImage("debootstrap", "", f"debootstrap:{_DEBIAN_RELEASE}")
    if image := store.find(text):
        return BaseImage("sif", str(image.path), f"sha256:{image.sha256}")
    path = expand_user(text)
    if path.is_file():
        return _file_base(path.resolve())
    transport, _, rest = text.partition(":")
    is_archive = transport in ("docker-archive", "oci-archive")
    if is_archive and Path(rest).is_file():
        return _file_base(Path(rest).resolve())
    if is_archive or (_FILE_NAME.search(text) and not _TRANSPORT.match(text)):
        raise EzpzError(f"the base {text} is not a file; name a tarball, a .sif or an image")
    if local := _local_image(text.removeprefix("docker-daemon:")):
        return local
    if transport == "ezpz":  # In a registry, that name is a stranger's.
        raise EzpzError(f"the store has no image {text}; see `ezpz image list`")
    source = text if _TRANSPORT.match(text) else f"docker://{text}"
    return BaseImage("uri", source, source)


def base_image_from_identity(identity: str) -> BaseImage:
    if identity.startswith("sha256:"):
        return BaseImage("gone", "", identity)
    return BaseImage(
        "debootstrap" if identity.startswith("debootstrap") else "uri", identity, identity
    )


def _file_base(path: Path) -> BaseImage:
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


def _local_image(name: str) -> BaseImage | None:
    if (docker := find_program("docker")) and (image_id := _image_id(docker, name)):
        return BaseImage("docker", image_id, image_id)
    if (podman := find_program("podman")) and (image_id := _image_id(podman, name)):
        return BaseImage("podman", image_id, f"sha256:{image_id}")
    return None


def _image_id(engine: str, name: str) -> str:
    inspect = [engine, "image", "inspect", "--format={{.Id}}", "--", name]
    try:
        return subprocess.run(inspect, capture_output=True, text=True, timeout=20).stdout.strip()
    except subprocess.TimeoutExpired:
        return ""
