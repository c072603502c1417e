"""Downloads source archives (sdists) without running any of their code.

`pip download` runs each archive's setup.py, and has no option not to. So this module reads the
indexes itself, with the addresses, logins, proxy and certificates of pip's configuration.
"""

import base64
import contextlib
import html
import io
import netrc
import re
import shutil
import ssl
import sys
import time
import urllib.request
from collections.abc import Collection, Iterator, Mapping, Sequence
from http.client import HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import IO
from urllib.error import HTTPError
from urllib.parse import SplitResult, unquote, urljoin, urlsplit

import certifi
from packaging import tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError
from ezpz.images.download import PIP_REMEDY, WheelDownloader, read_pip_config
from ezpz.images.recipe import PinnedPackage, Pins, normalize_package_name, without_credentials
from ezpz.images.steps import HASH_REMEDY, StepRunner
from ezpz.store import expand_user, sha256_of

_ARCHIVE = re.compile(r"(.+)-(\d[^-]*)\.(?:zip|tgz|tbz|txz|tar(?:\.(?:gz|bz2|xz))?)")
_LINK = re.compile(r"""<(a|base)\s(?:[^>]*?\s)?href\s*=\s*["']?([^"'\s>]+)""", re.IGNORECASE)


def download_source_archives(
    runner: StepRunner,
    pins: Pins,
    from_source: Collection[str],
    indexes: Sequence[str] = (),
    wheels: WheelDownloader | None = None,
) -> dict[str, Path]:
    """Download the sdists of packages that are in `from_source` or have no wheel for the image.

    `indexes` are further --extra-index-url and --find-links options. Hashes are checked.
    """
    sources, archives = _PipSources(runner.env, indexes), {}
    for name, pin in pins.items():
        try:
            url = pin.url or sources.find(name, pin, None if name in from_source else wheels)
            if not url or _file_name(url).endswith(".whl"):
                continue
            runner.show(f"Downloading {_file_name(url)}")
            file = archives[name] = runner.folder / "archives" / name / _file_name(url)
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("wb") as stream:
                sources.download(url, stream)
        except (OSError, LookupError) as error:
            raise runner.failure([without_credentials(str(error))], PIP_REMEDY) from None
        if pin.hashes and f"sha256:{sha256_of(file)}" not in pin.hashes:
            raise EzpzError(f"{file.name} does not have the lock's hash; {HASH_REMEDY}")
    return archives


def _file_name(url: str) -> str:
    return Path(unquote(urlsplit(url).path)).name


def _basic_auth(login: str) -> str:
    pair = login if ":" in login else f"{login}:"  # A token may stand alone.
    return f"Basic {base64.b64encode(pair.encode()).decode()}"


def _is_usable(file: str, name: str, version: str, wheel_tags: Collection[tags.Tag]) -> bool:
    """Whether a file is this release's source archive, or a wheel of it with one of the tags."""
    with contextlib.suppress(ValueError):  # Indexes also list files with malformed names.
        if archive := _ARCHIVE.fullmatch(file):
            found = (normalize_package_name(archive[1]), Version(archive[2]))
            return found == (name, Version(version))
        found_name, found_version, _, found_tags = parse_wheel_filename(file)
        has_version = Version(version) in (found_version, Version(found_version.public))
        return found_name == name and has_version and not found_tags.isdisjoint(wheel_tags)
    return False


class _PipSources(urllib.request.HTTPSHandler):
    """pip's indexes and links. As urllib's handler, it gives each host its own login and TLS."""

    def __init__(self, env: Mapping[str, str], options: Sequence[str]) -> None:
        super().__init__()
        self._env, self._config = env, read_pip_config(env)
        self._logins: dict[str, str] = {}  # USER:PASSWORD, by HOST:PORT.
        self._links = self._config.get("find-links", "").split()
        self._indexes = [self._config.get("index-url") or "https://pypi.org/simple"]
        self._indexes += self._config.get("extra-index-url", "").split()
        for option, _, url in (text.partition("=") for text in options):
            (self._links if option == "--find-links" else self._indexes).append(url)
        if self._config.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            self._indexes = []
        self._opener = urllib.request.build_opener(self, urllib.request.ProxyHandler({}))

    def find(self, name: str, pin: PinnedPackage, wheels: WheelDownloader | None) -> str | None:
        """Return the URL of a pinned package's file on pip's indexes and links.

        Given `wheels`, return None if that downloader should fetch a wheel instead.
        """
        wheel_tags: set[tags.Tag] = set()
        if wheels:
            python = [*map(int, wheels.python.split("."))]
            abi = f"cp{python[0]}{python[1]}"
            wheel_tags.update(tags.cpython_tags(python, [abi], wheels.platforms))
            wheel_tags.update(tags.compatible_tags(python, abi, wheels.platforms))
        listed, failures = list[str](), []
        for page in (*self._links, *(f"{url.rstrip('/')}/{name}/" for url in self._indexes)):
            try:
                listed += list(self._list(page))
            except FileNotFoundError:
                continue
            except OSError as error:  # Like pip, go on to the other sources.
                failures.append(str(error))
        found = [u for u in listed if _is_usable(_file_name(u), name, pin.version, wheel_tags)]
        # An index may have other files of this release than the locked ones.
        locked = [u for u in found if "#sha256=" not in u or f"sha256:{u[-64:]}" in pin.hashes]
        found = locked or found
        has_wheel = any(_file_name(url).endswith(".whl") for url in found)
        if wheels and (has_wheel or (failures and not found)):
            return None
        if not found:
            cause = f"pip's sources have no usable file of {pin.requirement}"
            raise LookupError("; ".join([cause, *failures]))
        return next((url for url in found if "#sha256=" in url), found[0])

    def _list(self, location: str) -> Iterator[str]:
        """Yield the URLs of the files in a folder, or on a web page."""
        if not location.startswith(("http://", "https://")):
            is_url = location.startswith("file:")
            path = expand_user(unquote(urlsplit(location).path) if is_url else location)
            page = path / "index.html" if path.is_dir() else path
            if path.is_dir():
                yield from (file.absolute().as_uri() for file in path.iterdir())
            if not page.is_file():
                return
            location = page.absolute().as_uri()
        if _ARCHIVE.fullmatch(_file_name(location)) or location.endswith(".whl"):
            yield location
            return
        text = io.BytesIO()
        base = self.download(location, text)
        for tag, link in _LINK.findall(text.getvalue().decode(errors="replace")):
            url = urljoin(base, html.unescape(link))
            if tag.lower() == "base":
                base = url
            else:
                yield url

    def download(self, url: str, stream: IO[bytes]) -> str:
        """Write a URL's bytes, undecoded, to `stream`. Return the URL after any redirects."""
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        if login:
            self._logins[host] = unquote(login)
        url = parts._replace(netloc=host, fragment="").geturl()
        timeout = float(self._config.get("timeout") or self._config.get("default-timeout") or 15)
        for attempt in range(int(self._config.get("retries", 5)) + 2):  # One may fetch a login.
            time.sleep(0.25 * attempt)
            try:
                with self._opener.open(url, timeout=timeout) as response:
                    stream.seek(0)
                    stream.truncate()
                    shutil.copyfileobj(response, stream)
                    return str(response.url)
            except HTTPError as error:
                cause = f"{url} gave HTTP status {error.code}"
                if error.code == 404:
                    raise FileNotFoundError(cause) from None
                if error.code < 500 and not (error.code == 401 and self._ask_keyring(url, host)):
                    break
            except (OSError, HTTPException) as error:
                cause = f"cannot download {url}: {error}"
        raise OSError(cause)

    def _ask_keyring(self, url: str, host: str) -> bool:
        """Get a host's login from the keyring, if pip is set to use one. Return if that worked."""
        provider = self._config.get("keyring-provider")
        user, _, password = self._logins.get(host, "").partition(":")
        if password or provider not in ("import", "subprocess"):
            return False
        program = ["keyring"] if provider == "subprocess" else [sys.executable, "-Pm", "keyring"]
        indexes = [one for one in map(without_credentials, self._indexes) if url.startswith(one)]
        for service in (*(f"{one.rstrip('/')}/" for one in indexes), host):
            question = ["get", service, user] if user else ["--mode=creds", "get", service]
            answer = run_command([*program, *question], env=self._env)
            if not answer.returncode:
                self._logins[host] = ":".join(filter(None, [user, *answer.stdout.splitlines()]))
                return True
        return False

    def https_request(self, request: urllib.request.Request) -> urllib.request.Request:
        """Add the proxy, and the login for the request's host, which no redirect carries along."""
        parts = urlsplit(request.full_url)
        login = self._logins.get(parts.netloc, "")
        if ":" not in login:
            with contextlib.suppress(OSError, netrc.NetrcParseError):
                file = expand_user(self._env.get("NETRC", "~/.netrc"))
                if entry := netrc.netrc(file).authenticators(parts.hostname or ""):
                    login = f"{entry[0]}:{entry[2]}"
        if login:
            request.add_unredirected_header("Authorization", _basic_auth(login))
        request.add_unredirected_header("Accept", "text/html, */*;q=0.1")
        request = super().https_request(request)
        if address := self._proxy_for(parts):
            proxy = urlsplit(address if "://" in address else f"http://{address}")
            login, _, host = proxy.netloc.rpartition("@")
            if login:
                request.add_unredirected_header("Proxy-Authorization", _basic_auth(unquote(login)))
            request.set_proxy(host, proxy.scheme)
        return request

    http_request = https_request

    def _proxy_for(self, url: SplitResult) -> str:
        def variable(name: str) -> str:
            return self._env.get(name) or self._env.get(name.upper(), "")

        exempt = [name.strip().lstrip(".") for name in variable("no_proxy").split(",")]
        hosts = (f".{url.hostname}", f".{url.netloc}")
        is_exempt = any(one == "*" or host.endswith(f".{one}") for host in hosts for one in exempt)
        from_env = "" if is_exempt else variable(f"{url.scheme}_proxy") or variable("all_proxy")
        return self._config.get("proxy") or from_env

    def https_open(self, request: urllib.request.Request) -> HTTPResponse:
        """Connect with pip's `cert`, `client-cert` and `trusted-host`."""
        context, parts = ssl.create_default_context(), urlsplit(request.full_url)
        bundle = self._env.get("REQUESTS_CA_BUNDLE") or self._env.get("CURL_CA_BUNDLE")
        trusted = [certifi.where(), self._config.get("cert"), bundle]
        for path in map(expand_user, filter(None, trusted)):
            context.load_verify_locations(*((None, path) if path.is_dir() else (path, None)))
        if client_cert := self._config.get("client-cert"):
            context.load_cert_chain(expand_user(client_cert))
        if {parts.netloc, parts.hostname} & {*self._config.get("trusted-host", "").split()}:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return self.do_open(HTTPSConnection, request, context=context)
