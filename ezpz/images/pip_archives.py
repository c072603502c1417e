"""A `pip download` that saves source archives as they are, and leaves wheels alone.

pip runs the setup.py of each archive that it downloads, and has no option not to. So this program
borrows pip's finder and session, with the user's indexes, credentials, proxy and certificates, and
does the rest itself. It is the only place that depends on those private parts of pip.

Its one argument, after pip's options, is a JSON file that gives each package's version or URL, and
its hashes. A package that has no suitable wheel is saved as DEST/NAME/FILE.
"""

import json
import shutil
import sys
from optparse import Values
from pathlib import Path
from typing import Any

from pip._internal.cli.cmdoptions import make_target_python
from pip._internal.commands.download import DownloadCommand
from pip._internal.exceptions import DistributionNotFound, InstallationError
from pip._internal.models.link import Link
from pip._internal.utils.hashes import Hashes
from pip._vendor.packaging.specifiers import SpecifierSet
from pip._vendor.urllib3.exceptions import HTTPError


class _SaveArchives(DownloadCommand):
    def run(self, options: Values, args: list[str]) -> int:
        session = self.get_default_session(options)
        finder = self._build_package_finder(
            options, session, make_target_python(options), ignore_requires_python=True
        )
        for name, pin in json.loads(Path(args[0]).read_bytes()).items():
            link = Link(pin["url"]) if pin["url"] else _find(finder, name, pin)
            if not link.is_wheel:
                print(f"Downloading {link.filename}", flush=True)
                _save(session, link, Path(options.download_dir, name, Path(link.filename).name))
        return 0


def _find(finder: Any, name: str, pin: dict[str, Any]) -> Link:
    hashes = Hashes({"sha256": [one.removeprefix("sha256:") for one in pin["hashes"]]})
    found = finder.find_best_candidate(name, SpecifierSet(f"=={pin['version']}"), hashes)
    if not found.best_candidate:
        raise DistributionNotFound(f"pip's sources have no usable file of {name}=={pin['version']}")
    link: Link = found.best_candidate.link
    return link


def _save(session: Any, link: Link, file: Path) -> None:
    file.parent.mkdir(parents=True)
    # Some servers call a .tar.gz an encoded .tar, whose hash would differ once decoded.
    headers = {"Accept-Encoding": "identity"}
    try:
        response = session.get(link.url_without_fragment, headers=headers, stream=True)
        if response.status_code != 200:
            raise InstallationError(f"{link.filename} gave HTTP status {response.status_code}")
        with file.open("wb") as stream:
            shutil.copyfileobj(response.raw, stream)
    except (OSError, HTTPError) as error:
        raise InstallationError(f"cannot download {link.filename}: {error}") from None


if __name__ == "__main__":
    sys.exit(_SaveArchives("download", "").main(sys.argv[1:]))
