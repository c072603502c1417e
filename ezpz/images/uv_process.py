"""Runs uv, set to look where pip does, since a build downloads with pip."""

import ast
import fcntl
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomlkit

from ezpz.common.errors import EzpzError
from ezpz.common.files import make_private_folder, nearest_existing
from ezpz.images.pins import URL_USER

_NO_ANSWER = re.compile(
    r"Failed to fetch|error sending request|could not be queried|Request failed|\b40[13] [UF]"
)


# They would make uv pass over the files that it is given here.
_UNSET = (
    *("UV_NO_CONFIG", "UV_CONFIG_FILE", "UV_PROJECT", "UV_WORKING_DIR", "UV_NO_SOURCES"),
    *("UV_LOCKED", "UV_FROZEN", "UV_NO_DEV", "UV_NO_GROUP", "UV_TORCH_BACKEND"),
)


class UvFailed(EzpzError):
    def __init__(self, status: int, output: str) -> None:
        self.status = status
        output = URL_USER.sub("", re.sub(r"[×╰─▶│├]", "", output))
        self.text = " ".join(output.split())
        self.is_gits = "Git operation failed" in output
        self.is_unreachable = self.is_gits or _NO_ANSWER.search(output) is not None
        """Whether an index or a repository gave no answer, as opposed to lacking a package."""
        # uv's hints name flags of its own, but only a hint tells of a refused login.
        cause, *hints = re.split(r"\bhint:", output)
        lines = [
            line.strip().removeprefix("error: ") for line in cause.splitlines() if line.strip()
        ]
        if "No solution found" not in cause:  # The first says what failed, and the last why.
            lines[1:-1] = []
        cause = " ".join(" ".join([*lines, *filter(_NO_ANSWER.search, hints)]).split())
        cause = re.sub(r"No solution found when resolving dependencies:? (cause: )?", "", cause)
        self.cause = cause if len(cause) <= 900 else f"{cause[:500]} … {cause[-400:]}"
        super().__init__(f"uv failed ({self.cause})")


class Uv:
    """Its cache is the user's, and `folder` takes what build backends leave behind."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run(
        self,
        arguments: Sequence[str | Path],
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> str:
        """Return its output. By default it searches all of pip's indexes, as pip does.

        `settings` are added to those of the project in `cwd`.
        """
        import uv

        forced = dict(self._cache)
        if settings:  # They pose as the system's, as uv reads only one file of the project's.
            (file := self.folder / "system/uv/uv.toml").parent.mkdir(parents=True, exist_ok=True)
            file.write_text(tomlkit.dumps(settings), encoding="utf-8")
            forced["XDG_CONFIG_DIRS"] = str(file.parents[1])
        defaults = self.pips_indexes() if env is None else env
        result = subprocess.run(
            [uv.find_uv_bin(), "--quiet", "--color=never", "--no-python-downloads", *arguments],
            cwd=cwd or self.folder,
            env={**self._always, **defaults, **self.backend_env, **forced},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if result.returncode:
            raise UvFailed(result.returncode, result.stderr)
        return result.stdout

    def pips_indexes(self) -> dict[str, str]:
        settings = {
            "UV_DEFAULT_INDEX": self._pips.get("index-url"),
            "UV_INDEX": " ".join(self._pips.get("extra-index-url", "").split()),
            "UV_INDEX_STRATEGY": "unsafe-best-match",
        }
        return {name: value for name, value in settings.items() if value}

    def pips_indexes_last(self, has_default: bool) -> list[dict[str, str]]:
        """Return settings to try in turn, under which a project's own indexes come first.

        uv takes a package only from the first index that has it. An extra index of pip's
        may hold just a few of its versions, so those are the last resort.
        """
        default = not has_default and self._pips.get("index-url")
        first = {"UV_INDEX_URL": default} if default else {}
        extra = " ".join(self._pips.get("extra-index-url", "").split())
        return [first, first | {"UV_EXTRA_INDEX_URL": extra}] if extra else [first]

    @property
    def pips_links(self) -> list[str]:
        return self._pips.get("find-links", "").split()

    @functools.cached_property
    def backend_env(self) -> dict[str, str]:
        """The environment, under which setuptools writes no `.egg-info` into a project."""
        (eggs := self.folder / "eggs").mkdir(exist_ok=True)
        (settings := self.folder / "setuptools.cfg").write_text(f"[egg_info]\negg_base={eggs}\n")
        env = {name: value for name, value in os.environ.items() if name not in _UNSET}
        return {**env, "DIST_EXTRA_CONFIG": str(settings), "PYTHONDONTWRITEBYTECODE": "1"}

    @functools.cached_property
    def _always(self) -> dict[str, str]:
        settings = {
            "UV_FIND_LINKS": ",".join(self.pips_links),
            "SSL_CERT_FILE": self._pips.get("cert"),
            "UV_INSECURE_HOST": " ".join(self._pips.get("trusted-host", "").split()),
        }
        return {name: value for name, value in settings.items() if value}

    @functools.cached_property
    def _cache(self) -> dict[str, str]:
        return cache_settings()

    @property
    def _pips(self) -> dict[str, str]:
        return _pips_settings(frozenset(os.environ.items()))


@functools.cache
def _pips_settings(env: frozenset[tuple[str, str]]) -> dict[str, str]:
    argv = [sys.executable, "-Pm", "pip", "config", "list"]
    listing = subprocess.run(argv, env=dict(env), capture_output=True, text=True).stdout
    found = re.findall(r"^(global|download|:env:)\.([\w-]+)=(.*)", listing, re.MULTILINE)
    return {
        key: ast.literal_eval(value)
        for _, key, value in sorted(found, key=lambda row: row[0], reverse=True)
    }


def cache_settings() -> dict[str, str]:
    """Return variables that move uv's cache to /tmp, if it cannot lock files where it is."""
    import uv

    answer = subprocess.run(
        [uv.find_uv_bin(), "cache", "dir", "--color=never"], cwd="/", capture_output=True
    )
    usual = Path(os.fsdecode(answer.stdout).rstrip("\n")).absolute()
    try:
        with tempfile.TemporaryFile(dir=nearest_existing(usual)) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return {"UV_CACHE_DIR": str(make_private_folder("/tmp") / "uv")}
    return {}
