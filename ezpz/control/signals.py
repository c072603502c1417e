"""The signals that concern a job, and how a command takes them while it has no ranks."""

import signal

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
NOTICES = (signal.SIGUSR1, signal.SIGUSR2)
JOB_SIGNALS = (*ENDING_SIGNALS, *NOTICES)
# sbatch's --signal and scancel can send any other too. These are the ones that programs use.
RARER_NOTICES = (signal.SIGALRM, signal.SIGXCPU, signal.SIGURG, signal.SIGWINCH)
WARNINGS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGUSR2)
"""A program is warned with the first of these that it handles. Lightning saves only on SIGUSR1."""
# A node holds the CLI's copy of a signal this long, in case the scheduler sends it one too.
ECHO_WAIT_SECONDS = 1

held_notices: set[int] = set()
"""The notices that this process has had while there were no ranks. The next ranks get them."""


class Interrupted(SystemExit):
    """An ending signal came while there were no ranks to pass it to."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def hold_notices() -> None:
    for number in NOTICES:
        signal.signal(number, lambda number, _: held_notices.add(number))


def unwind_on_signals() -> None:
    """An ending signal exits through every `finally`, and a notice is held for the ranks."""

    def interrupt(number: int, _: object) -> None:
        raise Interrupted(number)

    hold_notices()
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
