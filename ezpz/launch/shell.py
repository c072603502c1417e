"""Runs one command on the user's terminal, in a new container or a running rank's: `ezpz shell`."""

import os
import re
import shlex
import signal
import subprocess
from collections.abc import MutableMapping, Sequence

from ezpz.cluster.hosts import HostnameMatcher, expand_hostlist
from ezpz.cluster.schedulers import scheduler_named
from ezpz.common.commands import node_module_argv
from ezpz.common.errors import EzpzError
from ezpz.common.files import work_folder
from ezpz.common.processes import RUN_MARKER_VARIABLE, run_env_marker, shell_exit_status
from ezpz.launch.console import LaunchLog
from ezpz.launch.plan import dropped_variables_message
from ezpz.launch.prepare import prepare_launch
from ezpz.launch.request import LaunchRequest
from ezpz.launch.staging import try_staging_locally
from ezpz.node import container
from ezpz.node.container import find_dangling_path_vars, open_container
from ezpz.node.container_env import write_shell_script
from ezpz.runs import live
from ezpz.runs.listing import LaunchSummary

# It reads none of the user's rc files, which would activate the host's Python.
_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash --norc; exec /bin/sh"]
_FOR_RANKS = re.compile(r".*WORLD_SIZE|(ROLE|TORCHELASTIC|MASTER)_.*|EZPZ_RUN_COMMAND")


def run_container_shell(request: LaunchRequest, user_env: MutableMapping[str, str]) -> int:
    """Run the user's command, or a shell, in a container on this host. Return the exit status."""
    is_interactive = not request.command
    plan = prepare_launch(request._replace(command=request.command or _SHELL), user_env).plan()
    assert plan.container
    log = LaunchLog()
    log.print_plan_warnings(plan)
    try_staging_locally(plan, log)
    for name in plan.unset:
        user_env.pop(name, None)
    own = {k: v for k, v in plan.env.items() if k in request.exports or not _FOR_RANKS.fullmatch(k)}
    with (
        work_folder("runs", plan.run_id) as folder,
        open_container(plan.container.as_agent_message(), folder, ranks=1, given=own) as entrance,
    ):
        env: dict[str, str | None] = {**entrance.env, RUN_MARKER_VARIABLE: folder.name}
        container.write_command_script(folder, plan.cwd, env)
        for note in container.check_rank_command(folder, entrance, plan.cwd, plan.command):
            log.say(note, "W")
        hidden = find_dangling_path_vars(folder, entrance, user_env, settled=env)
        if plan.host_only_variables or hidden:
            log.say(*dropped_variables_message(plan.host_only_variables, hidden, plan.user_env))
        env |= hidden
        container.write_command_script(folder, plan.cwd, env, plan.command)
        lines = container.enter_container_lines(folder, entrance, may_have_tty=True)
        write_shell_script(folder / "shell", lines)
        guard = [*node_module_argv("ezpz.node.kill"), run_env_marker(folder)]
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
    return shell_exit_status(shell.returncode)


def attach_argv(launch: LaunchSummary, rank: int, command: Sequence[str]) -> list[str]:
    """Return the command line that runs a command, or a shell, beside a running launch's rank."""
    status = live.ask_for_status(launch.id)
    if "attempt_id" not in status:
        raise EzpzError(f"the ranks of {launch.id} are not running; see `ezpz top {launch.id}`")
    hosts, per_node = expand_hostlist(status["hosts"]), status["ranks_per_node"]
    if rank >= len(hosts) * per_node:
        raise EzpzError(f"the run has no rank {rank}; give one below {len(hosts) * per_node}")
    node, local_rank = divmod(rank, per_node)
    words = [f"{status['attempt_id']}-{node}", str(rank), str(local_rank), *(command or _SHELL)]
    argv = [*node_module_argv("ezpz.node.attach"), *words]
    host, has_tty = hosts[node], os.isatty(0) and os.isatty(1)
    if HostnameMatcher([host], ()).find_local_host() or (
        len(hosts) == 1 and launch.local_pid_and_start
    ):
        return argv
    scheduler = scheduler_named(launch.scheduler) if launch.job else None
    if prefix := scheduler and scheduler.argv_to_enter_job(launch.job, host, has_tty):
        return [*prefix, *argv]
    return ["ssh", "-t" if has_tty else "-T", "--", host, shlex.join(argv)]
