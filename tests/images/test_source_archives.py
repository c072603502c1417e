"""Source archives are fetched as pip is configured to, and none of their code runs."""

import base64
import contextlib
import http.server
import json
import os
import ssl
import tempfile
import threading
import urllib.parse
from pathlib import Path

import pytest
from support import run, write_program
from wheels import make_sdist, make_wheel

from ezpz.common.errors import EzpzError
from ezpz.images.download import WheelDownloader
from ezpz.images.recipe import PinnedPackage
from ezpz.images.source_archives import download_source_archives
from ezpz.images.steps import StepRunner, hide_build_progress
from ezpz.store import sha256_of

PASSWORD = f"{os.urandom(8).hex()}/+"
LOGIN = "Basic " + base64.b64encode(f"bob:{PASSWORD}".encode()).decode()


@pytest.fixture
def sdist(tmp_path):
    """Makes an sdist. The test fails if its setup.py is run."""
    files = {"setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    yield lambda folder, name, requires=(): make_sdist(folder, name, "1", files, requires)
    assert not (tmp_path / "ran").exists()


def pin(name, *files, version="1"):
    hashes = tuple(f"sha256:{sha256_of(file)}" for file in files)
    return {name: PinnedPackage(f"{name}=={version}", hashes)}


def fetch(pins, from_source=(), indexes=(), **env):
    """Return each archive's bytes. pip has no configuration but `env`."""
    env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, "NETRC": "netrc", **env}
    runner = StepRunner(Path(tempfile.mkdtemp(dir=".")), hide_build_progress, env)
    wheels = WheelDownloader(runner, json.dumps([[3, 11, 2], "2.36", "x86_64"]))
    found = download_source_archives(runner, pins, from_source, indexes, wheels)
    return {name: file.read_bytes() for name, file in found.items()}


@contextlib.contextmanager
def serving(login=None, tls=None, redirect=None):
    """Serve this folder, also as a proxy. Yield the address, and each request's path and login."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            self.path = urllib.parse.urlsplit(self.path).path
            if login and self.headers["Authorization"] != login:
                self.send_error(401)
            elif redirect and self.path.endswith(".gz"):
                self.send_response(302)
                self.send_header("Location", f"http://{redirect}{self.path}")
                self.end_headers()
            else:
                super().do_GET()

        def end_headers(self):
            if self.path.endswith(".gz"):  # Some servers call a .tar.gz an encoded .tar.
                self.send_header("Content-Encoding", "gzip")
            super().end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def test_only_what_has_no_suitable_wheel_or_is_asked_for_comes_as_source(sdist):
    Path("pip.py").write_text("open('ran', 'w')")
    wheel_tags = {
        "asked": "py3-none-any",
        "pure": "py3-none-any",
        "native": "cp311-cp311-manylinux_2_17_x86_64",
        "stable": "cp38-abi3-manylinux1_x86_64",
        "newer_python": "cp312-cp312-manylinux_2_17_x86_64",
        "newer_glibc": "cp311-cp311-manylinux_2_39_x86_64",
    }
    files = {name: sdist("links", name) for name in ("bare", *wheel_tags)}
    pins = {}
    for name, file in files.items():
        pins |= pin(name.replace("_", "-"), file)
    for name, tag in wheel_tags.items():
        make_wheel("links", name, "1").rename(f"links/{name}-1-{tag}.whl")
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "links"}
    found = fetch(pins, ["asked"], **env)
    assert sorted(found) == ["asked", "bare", "newer-glibc", "newer-python"]
    assert found["bare"] == files["bare"].read_bytes()

    sdist("links", "bare", ["something-else"])
    with pytest.raises(EzpzError, match=r"bare-1\.tar\.gz does not have the lock's hash"):
        fetch(pins, **env)


def test_the_locks_hash_chooses_among_indexes_that_a_file_or_the_project_names(sdist):
    files = [sdist("public/a", "a"), sdist("private/a", "a", ["b"])]
    for file in files:
        link = f"<A data-requires-python='&gt;=3' href='{file.name}#sha256={sha256_of(file)}'>"
        file.with_name("index.html").write_text(link)
    with serving() as (address, _):
        Path("pip.conf").write_text(f"[download]\nindex-url = http://{address}/public")
        private = [f"--extra-index-url={Path('private').absolute().as_uri()}"]
        for file in files:
            found = fetch(pin("a", file), indexes=private, PIP_CONFIG_FILE="pip.conf")
            assert found == {"a": file.read_bytes()}


@pytest.mark.parametrize("source", ["url", "netrc", "keyring"])
def test_a_private_index_gets_pips_login_and_a_host_that_it_redirects_to_does_not(source, sdist):
    file = sdist("simple/a", "a")
    with serving() as (storage, stored), serving(LOGIN, redirect=storage) as (address, _):
        env, user = {}, f"bob:{urllib.parse.quote(PASSWORD, safe='')}@"
        if source == "netrc":  # Its entries are for a host, whatever the port.
            address, user = address.replace("127.0.0.1", "localhost"), ""
            Path("netrc").write_text(f"machine localhost login bob password {PASSWORD}")
        elif source == "keyring":
            question = f"get http://{address}/simple/ bob"
            write_program(Path("bin/keyring"), f'[ "$*" = "{question}" ] && echo {PASSWORD}')
            env, user = {"PIP_KEYRING_PROVIDER": "subprocess", "PATH": "bin"}, "bob@"
        env["PIP_INDEX_URL"] = f"http://{user}{address}/simple"
        assert fetch(pin("a", file), **env) == {"a": file.read_bytes()}
        assert stored == [("/simple/a/a-1.tar.gz", None)]
        with pytest.raises(EzpzError, match="no usable file of a==2") as failed:
            fetch(pin("a", file, version="2"), **env)
    assert PASSWORD[:16] not in str(failed.value)


def test_an_index_that_refuses_is_named_for_a_source_and_otherwise_left_to_pip(sdist):
    pins = pin("a", sdist("simple/a", "a"))
    with serving(LOGIN) as (address, _):
        env = {"PIP_INDEX_URL": f"http://bob:{PASSWORD[:8]}@{address}/simple"}
        assert fetch(pins, **env) == {}
        with pytest.raises(EzpzError, match=f"http://{address}/simple/a/ gave HTTP status 401"):
            fetch(pins, ["a"], **env)


@pytest.mark.parametrize("variable", ["PIP_PROXY", "http_proxy"])
def test_requests_go_through_the_proxy(variable, sdist):
    file = sdist("simple/a", "a")
    with serving() as (index, direct), serving() as (proxy, proxied):
        env = {"PIP_INDEX_URL": f"http://{index}/simple", variable: f"http://{proxy}"}
        assert fetch(pin("a", file), **env) == {"a": file.read_bytes()}
        assert not direct and proxied[-1][0] == f"http://{index}/simple/a/a-1.tar.gz"
        fetch(pin("a", file), **env, no_proxy="127.0.0.1")
        assert bool(direct) == (variable == "http_proxy")


def test_tls_is_verified_with_pips_certificates(sdist):
    options = "-x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout key -out cert"
    names = ("-subj", "/CN=index", "-addext", "subjectAltName=IP:127.0.0.1")
    run("openssl", "req", *options.split(), *names)
    Path("both").write_text(Path("cert").read_text() + Path("key").read_text())
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="cert")
    tls.load_cert_chain("both")
    tls.verify_mode = ssl.CERT_REQUIRED
    file = sdist("simple/a", "a")
    with serving(tls=tls) as (address, _):
        env = {"PIP_INDEX_URL": f"https://{address}/simple", "PIP_CLIENT_CERT": "both"}
        with pytest.raises(EzpzError, match="CERTIFICATE_VERIFY_FAILED"):
            fetch(pin("a", file), ["a"], **env, PIP_RETRIES="0")
        for trust in ({"PIP_CERT": "cert"}, {"PIP_TRUSTED_HOST": address}):
            assert fetch(pin("a", file), **env, **trust) == {"a": file.read_bytes()}
