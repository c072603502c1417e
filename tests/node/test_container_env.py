"""What a node works out for its container. tests/e2e/test_inside.py runs the real engines."""

import grp
import os
import pwd
import subprocess
from pathlib import Path

import pytest
from plans import TRAIN, plan, slurm

from ezpz.engines import oci
from ezpz.engines.apptainer_build import drop_flags_unfit_for_builds
from ezpz.engines.base import STARTUP_SCRIPT, Bind, env_set_by_image
from ezpz.node import container_env
from ezpz.node.binds import find_node_binds
from ezpz.node.container_env import ContainerStartup, merge_search_paths


@pytest.mark.parametrize(
    ("users", "containers", "merged"),
    [
        ("/mine", "/.singularity.d/libs", "/mine:/.singularity.d/libs"),
        ("/mine:/usr/bin:/soft", "/venv/bin:/usr/bin:/bin", "/mine:/venv/bin:/usr/bin:/soft:/bin"),
        ("/usr/bin:/venv/bin", "/venv/bin:/usr/bin", "/usr/bin:/venv/bin"),
        ("/mine", "", "/mine"),
        ("", "/opt/lib::/.singularity.d/libs", "/.singularity.d/libs"),
        ("", "/opt/lib", ""),
    ],
)
def test_a_search_path_is_merged(users, containers, merged):
    assert merge_search_paths(users, containers) == merged


def test_an_images_value_beats_the_users_only_if_it_is_a_path():
    images = {"TZ": "Etc/UTC", "http_proxy": "http://a:1/", "ROOT": "/opt", "CFLAGS": "-I/opt/x"}
    os.environ.update(dict.fromkeys(images, "mine"))
    Path("environ").write_text("\0".join(f"{name}={value}" for name, value in images.items()))
    assert env_set_by_image(Path("environ"), os.environ).keys() & images.keys() == {
        "ROOT",
        "CFLAGS",
    }


@pytest.fixture
def binds(tmp_path, monkeypatch):
    monkeypatch.setattr("ezpz.node.binds._SYSTEM_NCCL_FILES", ())
    for name in ("home", "far/job", "far/other"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "far/key").touch()

    def binds(**env):
        env = {name: value.replace("TOP", str(tmp_path)) for name, value in env.items()}
        found = find_node_binds(env, [f"{tmp_path}/home"], tmp_path, [])
        return [str(bind).replace(str(tmp_path), "TOP") for bind in found]

    return binds


@pytest.mark.parametrize(
    "name", ["TMPDIR", "SLURM_TMPDIR", "PBS_JOBFS", "LOCAL_SCRATCH", "SNIC_TMP"]
)
def test_a_jobs_folder_is_bound(binds, name):
    assert binds(**{name: "TOP/far/job"}, APPTAINER_TMPDIR="TOP/far/other") == ["TOP/far/job"]


@pytest.mark.parametrize(
    "value", ["/", "/usr/share", "/var", "/dev/shm", "TOP/home", "TOP/far/no", "far"]
)
def test_no_folder_is_bound_that_is_the_images_or_seen_or_missing(binds, value):
    assert binds(TMPDIR=value) == []


def test_links_lead_to_what_is_bound(binds, tmp_path):
    (tmp_path / "home/tmp").symlink_to(tmp_path / "far/job")
    (tmp_path / "home/ticket").symlink_to(tmp_path / "far/key")
    assert binds(TMPDIR="TOP/home/tmp", KRB5CCNAME="FILE:TOP/home/ticket") == [
        "TOP/far/job",
        "TOP/far/key:TOP/far/key:ro",
    ]


def test_the_users_settings_for_nccl_lose_only_the_hosts_plugins(binds, tmp_path):
    kept = f"NCCL_NET=IB\nNCCL_TOPO_FILE={tmp_path}/far/key\n"
    (tmp_path / "home/.nccl.conf").write_text(kept)
    assert binds(HOME="TOP/home") == ["TOP/far/key:TOP/far/key:ro"]
    (tmp_path / "home/.nccl.conf").write_text(f"{kept}NCCL_NET_PLUGIN=ofi\n")
    assert binds(HOME="TOP/home")[0] == "TOP/nccl-0.conf:TOP/home/.nccl.conf:ro"
    assert (tmp_path / "nccl-0.conf").read_text() == kept


def test_nodes_add_nothing_for_a_guest_and_nothing_writable_under_a_read_only_bind():
    def shown(**changes):
        return plan(slurm("a"), TRAIN._replace(**changes)).container.as_agent_message().shown

    assert shown(untrusted_home="/guest/home") is None and shown(auto_bind=False) is None
    assert {"/local", "/data", "/home/me"} <= {*shown(binds=["/local:/data:ro"])}


def test_a_guests_variables_copy_no_file_of_the_users(tmp_path):
    (secret := tmp_path / "s/secret").parent.mkdir()
    secret.write_text("hf_very_secret")
    (folder := tmp_path / "run").mkdir()
    for value in (str(secret), f":{secret}", f"../../..{secret}", "secret"):
        env = dict.fromkeys(("LANG", "TZ", "TERM"), value)
        env |= dict.fromkeys(("LOCPATH", "TERMINFO"), str(tmp_path)) | {"TZDIR": str(secret.parent)}
        queries = ContainerStartup(folder)
        container_env.prepare_locale(env, os.environ, queries, [])
        container_env.prepare_time_zone(env, os.environ, queries)
        container_env.prepare_terminfo(env, os.environ, queries)
    assert not list(folder.iterdir())


def test_the_answers_to_queries_stay_apart(tmp_path):
    queries = ContainerStartup(tmp_path)
    queries.add_query("odd", r"printf 'a=b\nc\n'")
    queries.add_query("broken", "no-such-program")
    queries.add_query("last", "echo yes")
    queries.write()
    subprocess.run(["sh", STARTUP_SCRIPT], check=True)
    answers = [queries.answers[key] for key in ("odd", "broken", "last", "unasked")]
    assert answers == ["a=b\nc", "", "yes", ""]


def test_a_zone_and_a_terminal_that_the_image_lacks_are_copied(tmp_path):
    for name, content in (("Mars", b"TZif2"), ("o/odd", b"\x1a\x01..")):
        (tmp_path / "host" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "host" / name).write_bytes(content)
    env = {"TZ": "Mars", "TERM": "odd", "LANG": "C"}
    host_env = dict.fromkeys(("TZDIR", "TERMINFO"), str(tmp_path / "host"))
    queries = ContainerStartup(tmp_path)
    locale = container_env.prepare_locale(env, host_env, queries, [])
    zone = container_env.prepare_time_zone(env, host_env, queries)
    terminal = container_env.prepare_terminfo(env, host_env, queries)
    queries.write()
    subprocess.run(["sh", STARTUP_SCRIPT], check=True)
    copies = tmp_path / "zoneinfo"
    # The first is for an image with zones of its own, and the second for one with none.
    assert zone() in ({"TZ": f":{copies}/Mars"}, {"TZ": "Mars", "TZDIR": str(copies)})
    assert (copies / "Mars").read_bytes() == b"TZif2"
    assert terminal() == {"TERMINFO": str(tmp_path / "terminfo")}
    assert (locale()["LANG"], locale()["LC_ALL"]) == ("C", None)


def test_certificates_are_copied_once_and_a_sites_own_are_found(tmp_path):
    (store := tmp_path / "etc/ssl/certs").mkdir(parents=True)
    (bundle := store / "ca-certificates.crt").write_text("all")
    (store / "1a2b3c4d.0").symlink_to(bundle)
    assert not container_env.site_ca_bundle_env(tmp_path)
    (tmp_path / "usr/local/share/ca-certificates/site.crt").mkdir(parents=True)
    env = container_env.site_ca_bundle_env(tmp_path) | {"GIT_SSL_CAINFO": str(bundle)}
    copies = container_env.copy_certificates(env | {"SSL_CERT_DIR": str(store)}, tmp_path)
    assert copies["GIT_SSL_CAINFO"] == copies["SSL_CERT_FILE"] != str(bundle)
    assert Path(copies["SSL_CERT_FILE"]).read_text() == "all"
    assert [file.read_text() for file in Path(copies["SSL_CERT_DIR"]).iterdir()] == ["all"]


def test_docker_gets_the_name_of_a_user_whom_only_ldap_knows(tmp_path, monkeypatch):
    argv = [Bind(file, file, "ro").mount_flag() for file in oci.ACCOUNT_FILES]
    assert oci.add_user_to_passwd_binds(argv, tmp_path) == argv
    # Stand-ins for the answers of a directory service.
    user = pwd.struct_passwd(("ada", "x", 5001, 5002, "", "/home/ada", "/bin/zsh"))
    monkeypatch.setattr(pwd, "getpwuid", lambda _: user)
    monkeypatch.setattr(grp, "getgrgid", lambda _: grp.struct_group(("lab7", "x", 5002, [])))
    assert oci.add_user_to_passwd_binds(argv, tmp_path) == [
        Bind(str(tmp_path / Path(file).name), file, "ro").mount_flag() for file in oci.ACCOUNT_FILES
    ]
    hosts = Path("/etc/passwd").read_text()
    assert Path("passwd").read_text() == f"{hosts}ada:x:5001:5002::/home/ada:/bin/sh\n"
    assert "\nlab7:x:" in Path("group").read_text()


def test_a_build_takes_a_sites_flags_but_not_its_mounts():
    flags = ["--bind", "/a", "--fakeroot", "--nv", "-B/b", "--env=A=1", "--security", "x"]
    assert drop_flags_unfit_for_builds(flags) == ["--fakeroot", "--security", "x"]
