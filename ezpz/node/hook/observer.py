"""Watches a PyTorch program from inside, and publishes what it is doing for the node's agent.

It starts when the program imports torch. A hook counts the optimizers' steps, and a thread samples
the stack and the process groups a few times a second. The facts go, as JSON, into a small file that
is mapped into memory, which `node/rank_monitor.py` reads. No error in here reaches the program.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` calls it, and is slow to import.
import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False  # `typing` takes longer to import than Python takes to start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

FACTS_BYTES = 1 << 15
"""The size of a process's file. It starts with the JSON's CRC-32 and length, in 4 bytes each."""

_SAMPLE_SECONDS = 0.25
_RECHECK_SECONDS = 10
_TIMED_STEPS, _MAX_FRAMES, _MAX_STEP_FRAMES = 15, 40, 4
_SHARE_WEIGHT = 0.01
_SAVE_FUNCTIONS = {
    "torch.serialization": "save",
    "torch.distributed.checkpoint.state_dict_saver": "save async_save",
    "safetensors.torch": "save_file",
    "ezpz.checkpoint.saving": "save_checkpoint save_parts",
    "ezpz.checkpoint.memory.store": "MemoryCheckpoints.save",
    "lightning.pytorch.trainer.trainer": "Trainer.save_checkpoint",
    "pytorch_lightning.trainer.trainer": "Trainer.save_checkpoint",
    "transformers.trainer": "Trainer.save_model",
}
_PHASES_BY_MODULE = {
    "bdb": "debugging",
    "torch._dynamo.convert_frame": "compiling",
    "torch._inductor.compile_fx": "compiling",
    "torch.utils.cpp_extension": "compiling",
    "triton.compiler.compiler": "compiling",
}
_C10D, _TCP_TREE = "torch.distributed.distributed_c10d", "ezpz.distributed.tcp_tree"

_torch_state: Any = sys.modules.get("_ezpz_torch_state")
_observer: _Observer | None = None
_is_compiling: Callable[[], bool] = bool


class _Flags:
    """What the program's own calls set. torch.compile can trace a constant's assignment."""

    has_stepped = has_called_eval = False


_flags = _Flags()


def install(after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
    """Have this process observed from the moment that it imports torch."""
    after_import("torch", _quietly(_hook_into_torch))
    for module in _SAVE_FUNCTIONS:
        after_import(module, _quietly(_time_saves))


def _quietly(function: Callable[..., object]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        try:  # noqa: SIM105 (contextlib is slow to import)
            function(*arguments)
        except Exception:  # noqa: BLE001 (another release of torch must not end a training)
            pass

    return call


def _hook_into_torch(torch: Any) -> None:
    import functools

    global _is_compiling
    _is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
    count_step, set_eval = _quietly(_count_step), torch.nn.Module.eval

    def after_step(optimizer: Any, args: object, kwargs: object) -> None:
        if _is_compiling():
            _flags.has_stepped = True
        elif not _is_inside_another_step():
            count_step(optimizer)

    @functools.wraps(set_eval)
    def note_eval(self: Any) -> Any:
        if not _is_compiling():
            _flags.has_called_eval = True
        return set_eval(self)

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)
    torch.nn.Module.eval = note_eval
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_forget)
    atexit.register(_quietly(lambda: _observer.stop() if _observer else None))
    _start()
    _torch_state.call_on_joining(_quietly(lambda: _observer or _start()))


def _is_inside_another_step() -> bool:
    """Whether an optimizer's step was called by another's, as through `super().step()`."""
    frame: FrameType | None = sys._getframe(2)
    calls_hooks = frame and frame.f_code
    for _ in range(_MAX_STEP_FRAMES):
        frame = frame and frame.f_back
        if frame and frame.f_code is calls_hooks:
            return True
    return False


def _start() -> _Observer:
    global _observer
    _observer = _Observer()
    _observer.start()  # If this fails, steps are still counted here, and it is not tried again.
    return _observer


def _count_step(optimizer: Any) -> None:
    (_observer or _start()).count_step(optimizer)


def _pause() -> None:
    """A child must not inherit one of torch's locks from the sampling thread."""
    if _observer:
        _observer.is_paused = _observer.sampling.acquire(timeout=1)


def _resume() -> None:
    if _observer and _observer.is_paused:
        _observer.is_paused = False
        _observer.sampling.release()


def _forget() -> None:
    """Most children only load data. One that joins a world or steps gets its own observer."""
    global _observer
    _observer = None


def _time_saves(module: Any) -> None:
    for path in _SAVE_FUNCTIONS[module.__name__].split():
        kind, _, name = path.rpartition(".")
        owner = getattr(module, kind) if kind else module
        setattr(owner, name, _timed_as_save(getattr(owner, name)))


def _timed_as_save(function: Callable[..., Any]) -> Callable[..., Any]:
    import functools
    import inspect
    import io

    @functools.wraps(function)
    def save(*args: Any, **kwargs: Any) -> Any:
        observer = None if _is_compiling() else _observer
        # A tensor is pickled by a `torch.save` into memory.
        is_pickling = len(args) > 1 and type(args[1]) is io.BytesIO
        if is_pickling or not observer or observer.save_began or not observer.is_training_thread():
            return function(*args, **kwargs)
        observer.save_began = time.time()
        try:
            return function(*args, **kwargs)
        finally:
            observer.end_save()

    save.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return save


class _Observer:
    """Gathers the facts about one process. The keys of `_facts` are what the agent reads."""

    def __init__(self) -> None:
        import threading

        self.sampling = _thread.allocate_lock()
        self.is_paused = self._is_stopped = self._calls_eval_in_steps = False
        self.save_began = self._saving = self._recheck_at = 0.0
        self._main_thread = threading.main_thread()
        self._training_thread = self._main_thread.ident
        self._stepped: set[int] = set()
        self._durations: list[float] = []
        self._position: object = None
        self._samples_seen = 0
        self._groups = _torch_state.ProcessGroupReader()
        self._facts: dict[str, Any] = {
            "parent": os.getppid(),
            "task": int(os.environ["EZPZ_LOCAL_TASK"]),
            "rank": int(os.environ["RANK"]),
            "launched_as": os.environ["RANK"],
            "world_size": 0,
            "thread": os.getpid(),
            **dict.fromkeys(("samples", "share_samples", "moves", "gpu_bytes"), 0),
            **dict.fromkeys(("steps", "saved_steps"), 0),
            **dict.fromkeys(("first_at", "last_at", "saving_by_last_step"), 0.0),
            "resumed_from": -1,
            "waiting_share": 0.0,
            "waits_in": "",
        }

    def start(self) -> None:
        """Make the file for the facts, and start the thread that keeps it up to date."""
        import mmap

        self._facts["started"] = _own_start_time()
        with open(f"{os.path.dirname(__file__)}/facts/{os.getpid()}", "w+b") as file:  # noqa: PTH120, PTH123
            file.write(bytes(FACTS_BYTES))  # On a full disk, a hole in a mapped file would crash.
            file.flush()
            self._file = mmap.mmap(file.fileno(), FACTS_BYTES)
        # Unlike a thread of `threading`, this one is in no list that the program may wait for.
        _thread.start_new_thread(self._sample_for_ever, ())

    def stop(self) -> None:
        """Publish once more, and keep the thread out of torch, where Python's end would abort."""
        self._is_stopped = True
        self._sample_now()

    def is_training_thread(self) -> bool:
        """Return whether the caller is the thread that takes the steps."""
        return _thread.get_ident() == self._training_thread

    def end_save(self) -> None:
        """Add the save that has just ended to the time spent saving."""
        if self._facts["steps"]:
            self._saving += time.time() - self.save_began
        self.save_began, self._facts["saved_steps"] = 0.0, self._facts["steps"]

    def count_step(self, optimizer: Any) -> None:
        """Count an optimizer's step. Several optimizers that take turns make one step together."""
        facts, now = self._facts, time.time()
        if not facts["steps"] and _is_called_by_a_checkpoint():
            return
        if id(optimizer) in self._stepped or not facts["steps"]:
            self._stepped.clear()
            self._add_step(now)
            if facts["steps"] <= 2 or now > self._recheck_at:
                self._recheck_at = now + _RECHECK_SECONDS
                self._look_at_optimizer(optimizer)
        self._stepped.add(id(optimizer))

    def _add_step(self, now: float) -> None:
        facts = self._facts
        if facts["steps"]:
            self._durations.append(now - facts["last_at"])
            del self._durations[:-_TIMED_STEPS]
        else:
            facts["first_at"] = now
        facts["last_at"], facts["saving_by_last_step"] = now, self._saving
        facts["steps"] += 1
        # A call in every step, as for a frozen teacher, begins no evaluation.
        self._calls_eval_in_steps, _flags.has_called_eval = _flags.has_called_eval, False

    def _look_at_optimizer(self, optimizer: Any) -> None:
        """Note what only the training thread may ask for. This is too slow for every step."""
        facts = self._facts
        self._training_thread, facts["thread"] = _thread.get_ident(), _thread.get_native_id()
        try:
            if facts["steps"] == 1:
                facts["resumed_from"] = _torch_state.steps_before_this_one(optimizer)
                if world := _torch_state.other_world():
                    facts["rank"], facts["world_size"] = world
                facts["ignores_world"] = _is_called_by_a_lone_accelerate()
            facts["gpu_bytes"] = _torch_state.reserved_gpu_bytes(optimizer)
        finally:
            if facts["steps"] == 1:  # The program may be over before the next sample.
                self._sample_now()
            elif facts["steps"] > 2 and facts["samples"] == self._samples_seen:
                self._publish()  # The sampling thread is stuck, and the steps must still show.
            self._samples_seen = facts["samples"]

    def _sample_for_ever(self) -> None:
        # The program may block a signal in its own threads in order to wait for it.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        sample = _quietly(self._sample)
        while True:
            with self.sampling:
                if self._is_stopped:
                    return
                sample()
            # An uneven pause keeps the samples from falling at one place in each step.
            time.sleep(_SAMPLE_SECONDS * (0.5 + os.urandom(1)[0] / 255))

    def _sample_now(self) -> None:
        if self.sampling.acquire(timeout=1):
            try:
                self._sample()
            finally:
                self.sampling.release()

    def _sample(self) -> None:
        facts = self._facts
        if _flags.has_stepped:  # A compiled optimizer has taken one step or more.
            _flags.has_stepped = False
            self._add_step(time.time())
        moves = facts["moves"]
        _quietly(self._read_stack)()
        # A group's first collective changes a table of torch's that has no lock.
        _quietly(self._groups.read)(facts, not (facts["moves"] > moves and facts["waits_in"]))
        is_waiting = bool(facts["waits_in"] or facts.get("is_pending"))
        if facts["steps"]:
            weight = max(_SHARE_WEIGHT, 1 / (facts["share_samples"] + 1))
            facts["waiting_share"] += weight * (is_waiting - facts["waiting_share"])
            facts["share_samples"] += 1
        durations = sorted(self._durations)
        facts["seconds"] = durations[len(durations) // 2] if durations else 0.0
        began = self.save_began if facts["steps"] else 0
        facts["saving"] = self._saving + (time.time() - began if began else 0)
        facts["has_raised"] = sys.modules["_ezpz_exceptions"].note_exception()
        facts["is_stopped"] = self._is_stopped
        facts["samples"] += 1
        self._publish()

    def _read_stack(self) -> None:
        """Note the training thread's stack, whether it has changed, and what it shows."""
        facts, stacks = self._facts, _current_stacks()
        threads = self._training_thread or 0, self._main_thread.ident or 0
        stack = next(filter(None, map(stacks.get, threads)), [])
        modules = [frame.f_globals.get("__name__") for frame in stack]
        position = [(id(frame.f_code), frame.f_lasti) for frame in stack]
        has_moved, self._position = position != self._position, position
        facts["moves"] += has_moved
        facts["waits_in"], shown_from = "", 0
        for depth, module in enumerate(modules):
            name = stack[depth].f_code.co_name
            if module == _C10D and not name.startswith("_"):
                facts["waits_in"], shown_from = name, depth
            elif module == _TCP_TREE and name == "exchange":
                # Its lines differ by the rank's place in the tree.
                facts["waits_in"], shown_from = "a collective", depth + 1
        if has_moved:
            facts["stack"] = "".join(map(_describe, reversed(stack[shown_from:][:_MAX_FRAMES])))
        if time.time() - facts["last_at"] > 1:
            if (
                facts["world_size"]
                and not (has_moved or facts["waits_in"])
                and _is_in_wait(stack[0])
            ):
                facts["waits_in"] = "a send or a receive"
            # A GPU's backward pass, which may compile, has its own thread.
            others = (frame for each in stacks.values() for frame in each)
            modules += [frame.f_globals.get("__name__") for frame in others]
        facts["phase"] = self._phase(modules)
        facts["is_in_model"] = "torch.nn.modules.module" in modules[: len(stack)]

    def _phase(self, modules: list[Any]) -> str:
        for module in modules:
            if module in _PHASES_BY_MODULE:
                return _PHASES_BY_MODULE[module]
        if self.save_began:
            return "saving"
        if self._is_stopped or not self._main_thread.is_alive():
            return "exiting"
        is_new = _flags.has_called_eval and not self._calls_eval_in_steps
        return "evaluating" if is_new and self._facts["steps"] else ""

    def _publish(self) -> None:
        import json
        import zlib

        data = json.dumps(self._facts).encode()
        if len(data) > FACTS_BYTES - 8:
            data = json.dumps({**self._facts, "stack": "", "entered": {}}).encode()
        head = zlib.crc32(data).to_bytes(4, "big") + len(data).to_bytes(4, "big")
        self._file[: 8 + len(data)] = head + data


def _current_stacks() -> dict[int, list[FrameType]]:
    """Return each thread's frames, the innermost first."""
    import gc

    # Before Python 3.12, making a frame's object can start a garbage collection. That may deadlock,
    # or let the frame's own thread run on and free it, which crashes the process.
    pauses = sys.version_info < (3, 12) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        return {thread: _outwards_from(top) for thread, top in sys._current_frames().items()}
    finally:
        if pauses:
            gc.enable()


def _outwards_from(frame: FrameType | None) -> list[FrameType]:
    stack = []
    while frame:
        if frame.f_globals is not globals():
            stack.append(frame)
        frame = frame.f_back
    return stack


def _describe(frame: FrameType) -> str:
    code = frame.f_code
    return f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n'


def _is_in_wait(frame: FrameType) -> bool:
    """Whether the innermost frame is in a `wait()` that is no Python, as of `irecv`'s result.

    gloo's flight recorder leaves sends and receives out, so only the bytecode shows these.
    """
    import dis

    if "wait" not in frame.f_code.co_names:
        return False
    done = [one for one in dis.get_instructions(frame.f_code) if one.offset <= frame.f_lasti]
    return str(next(one.argval for one in reversed(done) if "CALL" not in one.opname)) == "wait"


def _is_called_by_a_checkpoint() -> bool:
    """A load or a save takes a step with no effect, to make the optimizer create its state."""
    modules = (str(frame.f_globals.get("__name__")) for frame in _outwards_from(sys._getframe()))
    packages = ("torch.distributed.checkpoint.", "ezpz.checkpoint.")
    return any(module.startswith(packages) for module in modules)


def _is_called_by_a_lone_accelerate() -> bool:
    """With no GPU, Accelerate joins the process group and then trains as a single process."""
    for frame in _outwards_from(sys._getframe()):
        if frame.f_globals.get("__name__") == "accelerate.optimizer":
            return bool(frame.f_locals["self"].accelerator_state.distributed_type == "NO")
    return False


def _own_start_time() -> str | None:
    """With it, the agent can tell whether this process is the one that has this pid out there."""
    try:
        with open("/proc/self/stat", "rb") as file:  # noqa: PTH123
            return file.read().rpartition(b")")[2].split()[19].decode()
    except OSError:
        return None
