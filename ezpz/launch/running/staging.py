"""Gets a plan's image to its nodes, in the form that the engine needs."""

import socket
import time
from collections.abc import Callable, Sequence

from ezpz.control.crew import Crew, Tally
from ezpz.control.messages import Answer, Received
from ezpz.engines import find_unsquashfs
from ezpz.images.sif import unpack_argv
from ezpz.images.store import Image, Store
from ezpz.launch.output.voice import Voice
from ezpz.launch.planning.plan import Plan
from ezpz.launch.running.start import NodesFailed, require_all
from ezpz.node.container import has_image, load_image
from ezpz.yeet.broadcast import broadcast_progress, broadcast_with_agents, copy_to_this_node
from ezpz.yeet.sources import prepare_image_copy


def stage_here_if_enough(plan: Plan, voice: Voice) -> bool:
    """Return whether that serves all nodes: this is the only one, or they share the store."""
    assert plan.container
    is_only_here = list(plan.layout.hosts) == [plan.allocation.local_host]
    if is_enough := is_only_here or plan.container.engine.store_is_shared:
        _Staging(plan, None, voice).run([plan.allocation.local_host or socket.gethostname()])
    return is_enough


def stage(plan: Plan, crew: Crew, voice: Voice, spares: int) -> None:
    _Staging(plan, crew, voice, spares).run(crew.hosts)


class _Staging:
    """Through a crew's agents, or with none in this process."""

    def __init__(self, plan: Plan, crew: Crew | None, voice: Voice, spares: int = 0) -> None:
        assert plan.container
        self._spares = spares
        self._plan, self._container, self._crew = plan, plan.container, crew
        self._say = voice.say

    def run(self, hosts: Sequence[str]) -> None:
        started, container = time.monotonic(), self._container
        copies = [] if container.engine.has_store else self._copy(hosts)
        was_needed = bool(copies or (container.engine.has_store and self._load(hosts)))
        if container.engine.has_store:
            how = f"{'loaded into' if was_needed else 'already in'} {container.engine.name}"
        elif copies:
            how = f"copied to {len(copies)} of {len(hosts)} nodes"
            if reused := sum(copy.reused for copy in copies):
                share = reused / sum(copy.reused + copy.size for copy in copies)
                how += f", which had {share:.0%} of it in other images"
        else:
            how = "already staged"
        seconds = time.monotonic() - started
        self._say(f"{container.image.name}: {how} ({seconds:.1f} s)", "I" if was_needed else "D")

    def _copy(self, hosts: Sequence[str]) -> list[Received]:
        """Return the receipts of the hosts that lacked the file."""
        image, stage_dir = self._container.image, self._container.stage_dir
        assert isinstance(image, Image)
        source, task = prepare_image_copy(image.path, image.sha256, Store().cache, stage_dir)
        with broadcast_progress(image.size, len(hosts)) as show:
            if self._crew:
                delivery = broadcast_with_agents(
                    self._crew, hosts, source, task, self._say, show, self._spares
                )
            else:
                delivery = copy_to_this_node(source, task, hosts[0], show)
        self._require_all(delivery, hosts)
        return [receipt for receipt in delivery.receipts.values() if not receipt.was_warm]

    def _load(self, hosts: Sequence[str]) -> int:
        """Return how many hosts' engines lacked the image."""
        container = self._container
        engine, image = container.engine, container.image
        which = (engine.name, engine.program, container.name)
        answers = self._call(hosts, has_image, *which).values_of(hosts)
        if not (lacking := [host for host, is_there in answers.items() if not is_there]):
            return 0
        unpack = staged = None
        if isinstance(image, Image):
            if self._crew:
                self._copy(lacking)
                staged = container.staged_path
            unpack = unpack_argv(find_unsquashfs(), image.path, "root", staged)
        self._say(f"{'Converting' if unpack else 'Pulling'} {image.name} for {engine.name}, once.")
        self._call(lacking, load_image, *which, unpack, staged, container.stage_dir)
        return len(lacking)

    def _call(self, hosts: Sequence[str], function: Callable[..., object], *words: object) -> Tally:
        tally = Tally()
        if self._crew:
            self._crew.call(hosts, tally, function, *words)
        else:
            tally.done[hosts[0]] = Answer(function(*words))
        self._require_all(tally, hosts)
        return tally

    def _require_all(self, tally: Tally, hosts: Sequence[str]) -> None:
        doing = f"cannot stage {self._container.image.name} on "
        if self._crew:
            require_all(self._crew, self._plan, tally, hosts, doing)
        elif tally.failures:
            raise NodesFailed(f"{doing}{hosts[0]}: {tally.failed[hosts[0]]}", hosts)
