"""Builds with Docker, through its SDK."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ezpz.engines.oci.client import DEFAULT_COMMAND, WHOLE_IMAGE, BuildStep, loaded_name
from ezpz.images.commands import SEE_MORE, Commands


class DockerClient:
    def __init__(self, commands: Commands) -> None:
        import docker

        self._commands = commands
        with self._calling("check that `docker ps` works"):
            # Committing gigabytes takes minutes.
            self._api = docker.from_env(timeout=3600).api

    @contextlib.contextmanager
    def _calling(self, remedy: str = SEE_MORE) -> Iterator[None]:
        import docker
        import requests

        try:
            yield
        except (docker.errors.DockerException, requests.RequestException) as error:
            cause = getattr(error, "explanation", None) or error
            raise self._commands.failure([str(cause)], remedy) from None

    def _follow(self, events: Iterable[Mapping[str, Any]], remedy: str) -> list[str]:
        """The daemon reports a failure as the last event of a successful request."""
        lines = []
        for event in events:
            if "error" in event:
                raise self._commands.failure([event["error"]], remedy)
            lines.append(event.get("stream") or event.get("status", ""))
            self._commands.show(lines[-1])
        return lines

    def run(self, step: BuildStep, remedy: str, commit_as: str | None = None) -> list[str]:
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
            return loaded_name(self._follow(self._api.load_image(file, quiet=True), WHOLE_IMAGE))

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
