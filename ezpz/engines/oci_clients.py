"""The calls with which a build drives Docker or Podman, and each engine's way to make them."""

import contextlib
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.commands import run_command
from ezpz.images.steps import VERBOSE_REMEDY, StepRunner

DEFAULT_COMMAND = 'CMD ["python3"]'
WHOLE_IMAGE = "check that it is a whole Linux image"


class BuildContainer(NamedTuple):
    """A container that runs one step of a build: its image, command, user and mounted folder."""

    image: str
    argv: Sequence[str]
    context: Path
    user: str
    limits: Sequence[str]
    variables: Mapping[str, str] = {}
    labels: Mapping[str, str] = {}


class PodmanCliClient:
    """The operations on images and containers that a build needs, through Podman's command line."""

    def __init__(self, program: str, commands: StepRunner) -> None:
        self._program, self._commands = program, commands

    def _quietly(self, *arguments: str) -> str:
        result = run_command([self._program, *arguments])
        return "" if result.returncode else result.stdout

    def run_container(self, step: BuildContainer, remedy: str, commit_as: str = "") -> list[str]:
        """Run a container and return its last output lines. `commit_as` saves it as an image."""
        name = f"ezpz-build-{secrets.token_hex(6)}"
        flags = [
            *(f"--name={name}", "--network=host", "--security-opt=label=disable", "--entrypoint="),
            *("--http-proxy=false", f"--user={step.user}", f"--volume={step.context}:/mnt"),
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
        """Return the engine's description of an image, or None if it has no such image."""
        answer = self._quietly("image", "inspect", "--", name)
        return json.loads(answer)[0] if answer else None

    def pull(self, name: str, remedy: str) -> None:
        """Pull an image from a registry. `remedy` is the advice that the error gives on failure."""
        self._commands.run([self._program, "pull", f"docker://{name}"], remedy)

    def push(self, name: str, remedy: str) -> None:
        """Push an image to a registry. `remedy` is the advice that the error gives on failure."""
        self._commands.run([self._program, "push", "--", name], remedy)

    def load(self, archive: Path) -> str:
        """Load an archive from `docker save`, and return the name of its image."""
        argv = [self._program, "load", "--quiet", f"--input={archive}"]
        return _loaded_name(self._commands.run(argv, WHOLE_IMAGE))

    def import_tarball(self, tarball: Path, name: str) -> None:
        """Make an image from a tarball of a root file system."""
        self._commands.run([self._program, "import", tarball, name], WHOLE_IMAGE)

    def tag(self, image: str, name: str) -> None:
        """Give an image another name."""
        self._commands.run([self._program, "tag", "--", image, name], "choose another --tag")

    def remove(self, name: str) -> None:
        """Remove an image, if it exists."""
        self._quietly("rmi", "--", name)


def _loaded_name(lines: Sequence[str]) -> str:
    """Return the name in the engine's last line, `Loaded image: NAME`."""
    return lines[-1].split()[-1]


class DockerSdkClient(PodmanCliClient):
    """The operations on images and containers that a build needs, through Docker's Python SDK."""

    def __init__(self, program: str, commands: StepRunner) -> None:
        import docker

        super().__init__(program, commands)
        with self._calling("check that `docker ps` works"):
            # Committing gigabytes takes minutes.
            self._api = docker.from_env(timeout=3600).api

    @contextlib.contextmanager
    def _calling(self, remedy: str = VERBOSE_REMEDY) -> Iterator[None]:
        import docker
        import requests

        try:
            yield
        except (docker.errors.DockerException, requests.RequestException) as error:
            cause = getattr(error, "explanation", None) or error
            raise self._commands.failure([str(cause)], remedy) from None

    def _follow(self, events: Iterable[Mapping[str, Any]], remedy: str) -> list[str]:
        """Show the daemon's events. It reports a failure as the last event of a good request."""
        lines = []
        for event in events:
            if "error" in event:
                raise self._commands.failure([event["error"]], remedy)
            lines.append(event.get("stream") or event.get("status", ""))
            self._commands.show(lines[-1])
        return lines

    def run_container(self, step: BuildContainer, remedy: str, commit_as: str = "") -> list[str]:
        from docker.utils.json_stream import split_buffer

        api = self._api
        mount = {"Type": "bind", "Source": str(step.context), "Target": "/mnt"}
        with self._calling():
            made = api.create_container(
                step.image,
                list(step.argv),
                entrypoint=[""],
                user=step.user,
                environment=dict(step.variables),
                labels=dict(step.labels),
                use_config_proxy=False,  # It would stay in the image.
                host_config=api.create_host_config(
                    network_mode="host", mounts=[mount], security_opt=["label=disable"]
                ),
            )
            try:
                api.start(made)
                output = split_buffer(api.logs(made, stream=True, follow=True))
                lines = self._commands.follow(output, lambda: api.wait(made)["StatusCode"], remedy)
                if commit_as:
                    api.commit(made, *commit_as.rsplit(":", 1), changes=[DEFAULT_COMMAND])
            finally:
                api.remove_container(made, force=True, v=True)
        return lines

    def inspect(self, name: str) -> Mapping[str, Any] | None:
        import docker

        with self._calling(), contextlib.suppress(docker.errors.NotFound):
            return dict(self._api.inspect_image(name))
        return None

    def pull(self, name: str, remedy: str) -> None:
        with self._calling(remedy):
            self._follow(self._api.pull(name, stream=True, decode=True), remedy)

    def push(self, name: str, remedy: str) -> None:
        with self._calling(remedy):
            self._follow(self._api.push(name, stream=True, decode=True), remedy)

    def load(self, archive: Path) -> str:
        with self._calling(WHOLE_IMAGE), archive.open("rb") as file:
            return _loaded_name(self._follow(self._api.load_image(file, quiet=True), WHOLE_IMAGE))

    def import_tarball(self, tarball: Path, name: str) -> None:
        with self._calling(WHOLE_IMAGE):
            answer = self._api.import_image_from_file(str(tarball), *name.rsplit(":", 1))
            self._follow(map(json.loads, answer.splitlines()), WHOLE_IMAGE)

    def tag(self, image: str, name: str) -> None:
        from docker.utils import parse_repository_tag

        with self._calling("choose another --tag"):
            self._api.tag(image, *parse_repository_tag(name))

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):  # The SDK's errors. It may never have been made.
            self._api.remove_image(name)
