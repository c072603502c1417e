"""Builds with Podman, through its command."""

import json
import secrets
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ezpz.engines.oci.client import DEFAULT_COMMAND, WHOLE_IMAGE, BuildStep, loaded_name
from ezpz.images.commands import Commands


class PodmanClient:
    def __init__(self, program: str, commands: Commands) -> None:
        self._program, self._commands = program, commands

    def _quietly(self, *arguments: str) -> str:
        argv = [self._program, *arguments]
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return "" if result.returncode else result.stdout

    def run(self, step: BuildStep, remedy: str, commit_as: str | None = None) -> list[str]:
        name = f"ezpz-build-{secrets.token_hex(6)}"
        flags = [
            *(f"--name={name}", "--network=host", "--security-opt=label=disable", "--entrypoint="),
            *(
                "--http-proxy=false",
                f"--user={step.user}",
                f"--volume={step.context}:/mnt",
            ),
            *(f"--ulimit={limit}" for limit in step.limits),
            *(f"--env={key}={value}" for key, value in step.variables.items()),
            *(f"--label={key}={value}" for key, value in step.labels.items()),
        ]
        try:
            argv = [self._program, "run", *flags, step.image, *step.argv]
            lines = self._commands.run(argv, remedy)
            if commit_as:
                commit = ["commit", "--quiet", f"--change={DEFAULT_COMMAND}", name, commit_as]
                self._commands.run([self._program, *commit])
        finally:
            self._quietly("rm", "--force", "--time=0", "--volumes", name)
        return lines

    def inspect(self, name: str) -> Mapping[str, Any] | None:
        answer = self._quietly("image", "inspect", "--", name)
        return json.loads(answer)[0] if answer else None

    def pull(self, name: str, remedy: str) -> None:
        self._commands.run([self._program, "pull", f"docker://{name}"], remedy)

    def push(self, name: str, remedy: str) -> None:
        self._commands.run([self._program, "push", "--", name], remedy)

    def load(self, archive: Path) -> str:
        argv = [self._program, "load", "--quiet", f"--input={archive}"]
        return loaded_name(self._commands.run(argv, WHOLE_IMAGE))

    def import_tarball(self, tarball: Path, name: str) -> None:
        self._commands.run([self._program, "import", tarball, name], WHOLE_IMAGE)

    def tag(self, image: str, name: str) -> None:
        self._commands.run([self._program, "tag", "--", image, name], "choose another --tag")

    def remove(self, name: str) -> None:
        self._quietly("rmi", "--", name)
