"""One attempt: starts the launcher, stages the image, lets the ranks go, and sees them out.

All its I/O is here. The decisions are those of `control.gathering` and `supervisor`.
"""

import os
import re
import subprocess

from ezpz.cluster.launchers import Local
from ezpz.common.files import work_folder
from ezpz.common.processes import ENDING_SIGNALS, Interrupted, deferred_signals
from ezpz.control.crew import Crew
from ezpz.control.events import (
    Event,
    ReaderIsBehind,
    Said,
    Send,
    Signalled,
    Tick,
    WarningIsDue,
    signal_in,
)
from ezpz.control.hub import Hub
from ezpz.control.messages import Output, RelayOutput, TookInput
from ezpz.launch.options import RunOptions
from ezpz.launch.output.console import Console
from ezpz.launch.output.voice import Voice
from ezpz.launch.planning.plan import Plan
from ezpz.launch.running.start import start
from ezpz.launch.running.stdin import StdinSender, may_read_stdin
from ezpz.launch.running.supervisor import Say, ShowHidden, Supervisor
from ezpz.launch.running.verdict import Outcome, Roster, output_failure
from ezpz.launch.wall_time import WallTimeWarning

# With more ranks than this, any line that they share on stderr is folded, not only errors.
_FEW_RANKS = 16
_BYTES_ON_THEIR_WAY = 32 << 20
_MESSAGES_PER_SECOND = 10_000
_LEAST_SECONDS = 0.1


def run_attempt(
    plan: Plan, options: RunOptions, voice: Voice, warning: WallTimeWarning | None = None
) -> Outcome:
    """Raise NodesFailed if the ranks could not go, and OutOfTime if the warning came first.

    A trial has no `warning`. It holds any notice for the program's own attempt.
    """
    stages_on_nodes = False
    if plan.container:
        from ezpz.launch.running import kernels, staging

        stages_on_nodes = not staging.stage_here_if_enough(plan, voice)

    if not (plan.container and plan.container.image.sha256):
        options = options._replace(kernel_bytes=0)  # They are kept by the image's digest.
    rules = _output_rules(plan, options, voice)
    console = Console(rules, len(plan.layout.hosts), plan.tasks_per_node, voice)
    stdin = StdinSender()
    has_input = not voice.capture and may_read_stdin()
    stdio = [None if has_input and not rules else subprocess.DEVNULL, *console.launcher_streams]
    hub = Hub(plan.layout.hosts, plan.allocation.local_host, plan.argv, stdio, plan.tasks_per_node)
    outcome = None
    try:
        with work_folder("runs", plan.run_id) as folder:
            (folder / "hosts").write_text(plan.hostfile_text)
            with hub:
                hub.patience = 1
                console.start(hub)
                check = warning.require_time if warning else lambda: None
                crew, began = Crew(hub, options.kill_after, voice.say, check), hub.now
                if stages_on_nodes:
                    staging.stage(plan, crew, voice, options.spares_left)
                if options.kernel_bytes:
                    kernels.bring(plan, crew, folder, voice.say)
                roster = start(crew, plan, options, rules, console.say)
                if rules:
                    stdin.start(hub, has_input)
                if options.kill_after:
                    left = options.kill_after - (hub.now - began)
                    options = options._replace(kill_after=max(left, _LEAST_SECONDS))
                outcome = _supervise(hub, roster, options, console, stdin, warning)
    finally:
        stdin.stop()
        console.finish(has_started=bool(outcome), is_impatient=not outcome or bool(outcome.signal))
        if hub.late_signal and not outcome:
            raise Interrupted(hub.late_signal)
    if not outcome.status and console.failure and not isinstance(console.failure, BrokenPipeError):
        outcome = output_failure(console.failure)._replace(signal=outcome.signal)
    return outcome._replace(signal=outcome.signal or hub.late_signal)


def _supervise(
    hub: Hub,
    roster: Roster,
    options: RunOptions,
    console: Console,
    stdin: StdinSender,
    warning: WallTimeWarning | None,
) -> Outcome:
    supervisor = Supervisor(roster, options, hub.now)

    def handle(event: Event) -> None:
        for action in supervisor.handle(event, hub.now):
            match action:
                case Send():
                    hub.send(action)
                case Say(text, level, details):
                    console.say(text, level, details)
                case ShowHidden(lines):
                    console.show_hidden(lines)

    while warning and deferred_signals:
        handle(Signalled(deferred_signals.pop()))
    has_warned = False
    while not supervisor.outcome:
        event = next(hub.events)
        match event:
            case Said(node, Output() as output):
                console.show(node, output)
            case Said(_, TookInput()):
                stdin.was_taken()
            case Tick():
                console.flush()
                if console.is_behind:
                    handle(ReaderIsBehind())
                if warning and not has_warned and warning.is_due():
                    has_warned = True
                    handle(WarningIsDue())
            case _ if signal_in(event) in ENDING_SIGNALS:
                options.on_end_signal()
            case _ if not warning and signal_in(event) not in (0, *ENDING_SIGNALS):
                deferred_signals.add(signal_in(event))
        handle(event)
    deferred_signals.update(supervisor.undelivered)
    return supervisor.outcome


def _output_rules(plan: Plan, options: RunOptions, voice: Voice) -> RelayOutput | None:
    """Return None for a lone rank on this machine, which keeps the terminal if it can."""
    is_alone = plan.tasks_per_node == 1 and isinstance(plan.launcher, Local)
    if is_alone and not (options.timeout or options.filters or voice.logs or voice.capture):
        return None
    nodes, site = len(plan.layout.hosts), plan.allocation.site
    unwanted = [re.escape(os.fsencode(text)) for text in options.filters if text]
    if site:
        unwanted += [pattern.encode() for pattern in site.launch.noise]
    return RelayOutput(
        window=min(max(_BYTES_ON_THEIR_WAY // nodes, 1 << 13), 1 << 20),
        interval=nodes / _MESSAGES_PER_SECOND,
        unwanted=unwanted,
        folds_every_line=nodes * plan.tasks_per_node > _FEW_RANKS,
        is_logged=bool(voice.logs),
        looks_for_progress=options.auto_retry,
        launcher_shows_it=plan.launcher_shows_output,
    )
