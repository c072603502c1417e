"""A program that makes one call of spython: `spython_call.py build|execute ARGUMENTS`.

It is a process of its own, so that a build can give the engine its own variables, and stop it.
"""

import json
import subprocess
import sys


def main(method: str, arguments: str) -> int:
    """Run `build` or `execute` of spython, Singularity's Python client. Return the exit status."""
    from spython.main import Client

    given = {**json.loads(arguments), "sudo": False, "quiet": True, "stream": True}
    if method == "build":
        _, lines = Client.build(**given)
    else:
        lines = Client.execute(**given, stream_type="both")
    try:
        sys.stdout.writelines(lines)
    except subprocess.CalledProcessError as error:
        return error.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
