"""Runs `ezpz` in a fork of the test's process, which spares it a Python's start and its imports.

These functions stand in for those of the same names in `support`.
"""

import contextlib
import functools
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import traceback

import support

from ezpz import cli

for _name in ("cli.image", "cli.rerun", "cli.runs", "cli.submit", "launch.rerun", "submit.resume"):
    importlib.import_module(f"ezpz.{_name}")


def ezpz(*arguments, env=None, status=0, cwd="."):
    argv = ["ezpz", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        if not (child := os.fork()):
            try:
                os._exit(_main(argv, env or {}, cwd, stdout, stderr))
            finally:
                os._exit(1)
        try:
            returncode = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except BaseException:  # The test has timed out.
            os.kill(child, signal.SIGKILL)
            raise
        stdout.seek(0), stderr.seek(0)
        result = subprocess.CompletedProcess(argv, returncode, stdout.read(), stderr.read())
    assert status in (None, returncode), f"{result.stdout}\n{result.stderr}"
    return result


def _main(argv, env, cwd, stdout, stderr):
    for number, source in enumerate([os.open(os.devnull, 0), stdout.fileno(), stderr.fileno()]):
        os.dup2(source, number)
    with contextlib.ExitStack() as streams:
        sys.stdin, sys.stdout, sys.stderr = (
            streams.enter_context(os.fdopen(number, mode)) for number, mode in enumerate("rww")
        )
        try:
            sys.argv = argv
            os.environ.update({name: str(value) for name, value in env.items()})
            os.chdir(cwd)
            cli.main()
        except SystemExit as end:
            return end.code or 0
        except BaseException:
            traceback.print_exc()
            raise
    return 0


def refusal(*arguments, status=1, **options):
    """Return the one line with which ezpz refuses."""
    result = ezpz(*arguments, status=status, **options)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("ezpz: error: ") and "; " in line, line
    return line


run_after = functools.partial(support.run_after, ezpz=ezpz, pause=0.5)
