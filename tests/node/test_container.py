"""With no container, a mount namespace stands in for one."""

import os

from support import need

from ezpz.engines.base import ContainerEntry
from ezpz.launch.plan import dropped_variables_message
from ezpz.node import container
from ezpz.node.container import find_dangling_path_vars


def test_what_names_a_path_or_program_that_only_the_host_has_is_hidden(tmp_path):
    need(os.getuid() == 0, "root, to mount")
    (host := tmp_path / "host's own").mkdir()
    (host / "12:00").mkdir()
    (host / "cc").touch()
    cover = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', str(host)]
    container.write_command_script(tmp_path, "/", {})
    dropped = {
        "CC": f"{host.parent}/absent/cc -O2",
        "CXX": "no-such-compiler",
        "DATA": f"{host}/12:00",
        "NCCL_TOPO_FILE": "/opt/another-machine/topology.xml",
    }
    kept = {
        "FC": "sh",
        "HOME": f"{host}/cc",
        "PBS_NODEFILE": f"{host}/cc",
        "GIVEN_WITH_X": f"{host}/cc",
        "NCCL_DEBUG_FILE": f"{tmp_path}/log.%h",
        "OUTPUT": "/not/made/yet",
        "ROUTE": "/v1/models",
        "URL": "https://example.org:/tmp",
        "SEEN": str(tmp_path),
        "NCCL_ALGO": "Ring",
    }
    env = {**dropped, **kept, "CPATH": f"{host}/cc:include:/usr", "MANPATH": f":{host}/cc"}
    assert find_dangling_path_vars(
        tmp_path, ContainerEntry(cover), env, settled=["GIVEN_WITH_X"]
    ) == {
        **dict.fromkeys([*dropped, "MANPATH"]),
        "CPATH": "include:/usr",
    }


def test_the_line_names_data_and_compilers_before_a_hundred_of_the_modules_paths():
    env = {f"CRAY_{number:03}": "/opt/cray/pe" for number in range(100)} | {"CXX": "CC"}
    line, level = dropped_variables_message(["NCCL_NET"], env, env)
    assert ": CXX, NCCL_NET, CRAY_000, " in line and " and 90 more." in line and level == "I"
    env["ZEBRA_DATA"] = "/data/zebra"
    line, level = dropped_variables_message([], env, env)
    assert ": ZEBRA_DATA, CXX, " in line and level == "W"
