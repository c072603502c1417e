"""Runs one command in a plan's container, on the user's terminal."""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Collection

from ezpz.common.commands import node_module_argv
from ezpz.common.files import work_folder
from ezpz.common.output import print_log_line
from ezpz.common.processes import RUN_MARKER_VARIABLE, run_marker_entry, shell_status
from ezpz.launch.plan import LaunchPlan, dropped_variables_message
from ezpz.node import container
from ezpz.node.container import find_dangling_variables, open_container
from ezpz.node.container_env import write_script

_FOR_RANKS = re.compile(r".*WORLD_SIZE|(ROLE|TORCHELASTIC|MASTER)_.*|EZPZ_RUN_COMMAND")


def run_shell(
    plan: LaunchPlan, exported: Collection[str], is_interactive: bool, warn: Callable[[str], None]
) -> int:
    assert plan.container
    for name in plan.unset:
        os.environ.pop(name, None)
    own = {k: v for k, v in plan.env.items() if k in exported or not _FOR_RANKS.fullmatch(k)}
    with (
        work_folder("runs", plan.run_id) as folder,
        open_container(plan.container.order(), folder, ranks=1, given=own) as entrance,
    ):
        env: dict[str, str | None] = {**entrance.env, RUN_MARKER_VARIABLE: folder.name}
        container.write_command_script(folder, plan.cwd, env)
        for note in container.check_command(folder, entrance, plan.cwd, plan.command):
            warn(note)
        hidden = find_dangling_variables(folder, entrance, os.environ, settled=env)
        if plan.unseen or hidden:
            print_log_line(*dropped_variables_message(plan.unseen, hidden, plan.secrets))
        env |= hidden
        container.write_command_script(folder, plan.cwd, env, plan.command)
        if entrance.is_remote and os.isatty(0) and os.isatty(1):
            entrance = entrance._replace(argv=[*entrance.argv[:-1], "--tty", entrance.argv[-1]])
        write_script(folder / "shell", container.enter_container_lines(folder, entrance))
        guard = [*node_module_argv("ezpz.node.kill"), run_marker_entry(folder)]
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
