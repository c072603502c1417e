"""Many hosts at once, with a stand-in for ssh that counts the logins under way."""

import sys
from pathlib import Path

import pytest
from support import run, write_program

from ezpz.common.environment import ADDRESS_VARIABLE

LAUNCHER = """
import resource, sys
from ezpz.control import ssh_launcher as ssh
resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150))
ssh._LOGINS_AT_ONCE = 8
ssh.main(sys.argv[1:])"""


@pytest.mark.slow
def test_logins_are_bounded_and_a_host_costs_one_descriptor():
    Path("hosts").write_text("".join(f"n{number}\n" for number in range(100)))
    for folder in ("logins", "up"):
        Path(folder).mkdir()
    login = "mkdir logins/$4; ls logins | wc -l >>counts; sleep 0.02; rmdir logins/$4"
    write_program(Path("ssh"), f"{login}; HOST=$4 exec sh")
    agent = (
        "touch up/$HOST; for i in $(seq 40); do [ -e up/n99 ] && exit; sleep 0.5; done; touch late"
    )
    line = [sys.executable, "-c", LAUNCHER, "./ssh", "hosts", "sh", "-c", agent]
    run(*line, env={ADDRESS_VARIABLE: "gone"})
    assert len(list(Path("up").iterdir())) == 100 and not Path("late").exists()
    assert max(map(int, Path("counts").read_text().split())) <= 8
