"""Runs one command in a plan's container, on the user's terminal."""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Collection

from ezpz.common.commands import node_module_argv
from ezpz.common.files import work_folder
from ezpz.common.processes import shell_status
from ezpz.launch.output.unseen import about_unseen
from ezpz.launch.output.voice import say
from ezpz.launch.planning.plan import Plan
from ezpz.node import MARKER, checks, marker_of, scripts
from ezpz.node.container import open_container
from ezpz.node.wall import hidden_variables

_FOR_RANKS = re.compile(r".*WORLD_SIZE|(ROLE|TORCHELASTIC|MASTER)_.*|EZPZ_RUN_COMMAND")


def run_shell(
    plan: Plan, exported: Collection[str], is_interactive: bool, warn: Callable[[str], None]
) -> int:
    assert plan.container
    for name in plan.unset:
        os.environ.pop(name, None)
    own = {k: v for k, v in plan.env.items() if k in exported or not _FOR_RANKS.fullmatch(k)}
    with (
        work_folder("runs", plan.run_id) as folder,
        open_container(plan.container.order(), folder, ranks=1, given=own) as entrance,
    ):
        env: dict[str, str | None] = {**entrance.env, MARKER: folder.name}
        scripts.write_inner(folder, plan.cwd, env)
        for note in checks.check_command(folder, entrance, plan.cwd, plan.command):
            warn(note)
        hidden = hidden_variables(folder, entrance, os.environ, settled=env)
        if plan.unseen or hidden:
            say(*about_unseen(plan.unseen, hidden, plan.secrets))
        env |= hidden
        scripts.write_inner(folder, plan.cwd, env, plan.command)
        if entrance.is_remote and os.isatty(0) and os.isatty(1):
            entrance = entrance._replace(argv=[*entrance.argv[:-1], "--tty", entrance.argv[-1]])
        scripts.write_script(folder / "shell", scripts.enter_lines(folder, entrance))
        guard = [*node_module_argv("ezpz.node.guard"), marker_of(folder)]
        with (
            subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True),
            subprocess.Popen(["/bin/sh", str(folder / "shell")]) as shell,
        ):
            # The terminal's keys are for the shell.
            for number in (signal.SIGINT, signal.SIGQUIT):
                signal.signal(number, signal.SIG_IGN)
            # An interactive shell ignores SIGTERM.
            on_term = signal.SIGHUP if is_interactive else signal.SIGTERM
            signal.signal(signal.SIGTERM, lambda *_: shell.send_signal(on_term))
            signal.signal(signal.SIGHUP, lambda *_: shell.send_signal(signal.SIGHUP))
    return shell_status(shell.returncode)
