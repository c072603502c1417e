"""Turns the hook on in each Python that a rank starts. It imports only what that rank needs."""

import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than Python takes to start.
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(__file__)  # noqa: PTH120
_LARGE_IMPORTS = (
    *("torch", "torch._dynamo", "sympy"),
    *("torch.distributed.checkpoint", "torch.distributed.fsdp", "torch.distributed.tensor"),
)


def _dump_stack_on_request() -> None:
    import _signal  # type: ignore[import-not-found]  # `signal` is slow to import.
    import atexit
    import faulthandler

    path = f"{_HERE}/stacks/{os.environ.get('RANK', '0')}.{os.getpid()}"
    # faulthandler needs no interpreter lock, so it answers from inside a collective too. SIGURG
    # does nothing to a process that has not asked for it.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    faulthandler.register(_signal.SIGURG, os.open(path, flags, 0o600))
    owner = os.getpid()
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(_signal.SIGURG))
    atexit.register(lambda: os.getpid() == owner and os.access(path, os.F_OK) and os.unlink(path))  # type: ignore[func-returns-value]  # noqa: PTH108


def _with_other_nodes(words: "list[str]") -> "list[str]":
    """Return Accelerate's arguments, with the options that join this node to the others."""
    if "EZPZ_NESTED_WORLD" not in os.environ:
        return words
    nested = sys.modules["_ezpz_nested"]
    nodes, per_node, node, address, port = os.environ.pop("EZPZ_NESTED_WORLD").split()
    world = nested.RendezvousSettings(int(nodes), int(per_node), int(node), address, port)
    variables, joined = nested.add_rendezvous_options("accelerate", words, world, os.environ)
    os.environ.update(variables)
    return list(joined)


def _join_nodes_in_parser(launch: "Any") -> None:
    """Do that for a program, such as trl, that calls Accelerate's launcher as a library."""
    make_parser = launch.launch_command_parser

    def launch_command_parser(*args: object, **kwargs: object) -> object:
        parser = make_parser(*args, **kwargs)
        parse = parser.parse_known_args
        parser.parse_known_args = lambda args=None, namespace=None: parse(
            _with_other_nodes(sys.argv[1:] if args is None else list(args)), namespace
        )
        return parser

    launch.launch_command_parser = launch_command_parser


def _is_accelerate() -> bool:
    if sys.argv[0] == "-m":
        return "accelerate.commands.launch" in getattr(sys, "orig_argv", ())
    return sys.argv[0].rpartition("/")[2] == "accelerate" and sys.argv[1:2] == ["launch"]


def _read_files_as_submitted() -> None:
    snapshot, views = __import__("_ezpz_snapshot"), __import__("_ezpz_snapshot_view")
    try:
        files = snapshot.Snapshot(os.environ[snapshot.FOLDER_VARIABLE])
    except OSError as error:  # Python would print any other error, and run the edited code.
        sys.exit(f"ezpz: error: cannot read the run's snapshot ({error}); submit it with --live")
    if snapshot.TIMELINE_VARIABLE in os.environ:
        snapshot.log_python_start_and_exit(files, os.environ[snapshot.TIMELINE_VARIABLE])
    view = views.SnapshotView(files)
    views.run_script_as_submitted(view)
    os.environ.pop(snapshot.TIMELINE_VARIABLE, None)  # Its own children are no steps of the shell.
    view.install()


if "EZPZ_RUN_SNAPSHOT" in os.environ and sys.version_info >= (3, 8):
    _read_files_as_submitted()
if sys.version_info >= (3, 7) and os.access(f"{_HERE}/stacks", os.W_OK):
    _dump_stack_on_request()
if "EZPZ_NESTED_WORLD" in os.environ and _is_accelerate():
    __import__("_ezpz_nested")
    _options_at = 1 if sys.argv[0] == "-m" else 2
    sys.argv[_options_at:] = _with_other_nodes(sys.argv[_options_at:])
if sys.version_info >= (3, 7):  # noqa: UP036 (a system's own Python may be 3.6)
    _after_import = __import__("_ezpz_import_watch").after_import
    for _name in _LARGE_IMPORTS:
        sys.modules["_ezpz_import_watch"].import_without_collections(_name)
    if "EZPZ_GPU_VENDOR" in os.environ:
        __import__("_ezpz_nested")  # The check needs it later, when this folder is off the path.
        _after_import("torch", __import__("_ezpz_gpu_check").require_gpu)
    __import__("_ezpz_hf_calls").record_hf_downloads(_after_import)
    __import__("_ezpz_signal_calls").watch_signal_handlers()
    _after_import("pdb", __import__("_ezpz_debugger").connect_to_launch)
    if "EZPZ_NESTED_WORLD" in os.environ:
        __import__("_ezpz_nested")
        _after_import("accelerate.commands.launch", _join_nodes_in_parser)
if sys.version_info >= (3, 8) and "EZPZ_LOCAL_TASK" in os.environ:
    if os.access(f"{_HERE}/facts", os.W_OK):
        __import__("_ezpz_exceptions").install()
        __import__("_ezpz_torch_state")
        __import__("_ezpz_observer").install(_after_import)

# The environment's own sitecustomize, which this one hides, still runs.
sys.path[:] = [entry for entry in sys.path if entry != _HERE]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
    sys.modules[__name__] = _this
