"""Runs each program of `programs.py` wrapped, and as one plain process on the joined batch."""

import collections
import copy
import dataclasses
import os
import traceback

import torch
from programs import PROGRAMS, Batch
from torch.distributed.tensor import DTensor

import ezpz

ROWS, STEPS = 4, 6
# The error may be this share of how far training has moved a tensor.
TOLERANCES = {"fp32": 2e-3, "default": 0.12}


@dataclasses.dataclass
class Run:
    """What a program is given. With `options` of None it is the plain process."""

    parts: int
    options: dict | None = None
    step: int = 0

    def __post_init__(self):
        is_split = self.options is not None and ezpz.get_world_size() > 1
        self.owners = [ezpz.get_rank()] if is_split else list(range(self.parts))
        self.is_first = self.owners[0] == 0
        self.is_split = is_split
        self.models, self.starts = [], []

    def wrap(self, model, **options):
        self.models.append(model)
        if self.options is None:
            self.starts.append(copy.deepcopy(model.state_dict()))
            return model
        return ezpz.wrap_model(model, **self.options | options)

    def batch(self, seed):
        """Return this process's rows of a joined batch, each with the rank that it belongs to."""
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(self.parts, ROWS, 8, generator=generator, device="cpu")
        x = x + torch.arange(self.parts, device="cpu").view(-1, 1, 1) / 2
        x = x[self.owners].flatten(0, 1).to(torch.get_default_device())
        owner = torch.tensor(self.owners).repeat_interleave(ROWS)
        return Batch(x, (x[:, :2] * x[:, 2:4]).tanh() + 1, owner)

    def steps(self):
        for self.step in range(STEPS):
            yield self.step, self.batch(self.step)

    def mean(self, value):
        return ezpz.all_reduce(value, "mean") if self.is_split else value

    def barrier(self):
        if self.is_split:
            ezpz.barrier()

    def file(self, name):
        return f"{name}-{'wrapped' if self.is_split else ezpz.get_rank()}.pt"


def whole(value):
    value = value.full_tensor() if isinstance(value, DTensor) else torch.as_tensor(value)
    return value.detach().to_dense().to("cpu", torch.complex128)


def results_of(program, run):
    """Return the weights, the buffers, an evaluation's outputs and what the program returns."""
    torch.manual_seed(0)
    results = dict(program.function(run) or {})
    for index, model in enumerate(run.models):
        tensors = (*model.named_parameters(), *model.named_buffers())
        saved = model.state_dict().keys()
        results |= {(index, name): value for name, value in tensors if name in saved}
    if evaluate := getattr(run.models[0], "evaluate", None):
        run.models[0].eval()
        with torch.no_grad():
            results["outputs"] = evaluate(Run(run.parts).batch(99))
    return {key: whole(value) for key, value in results.items()}


def difference(expected, got, starts, tolerance):
    """Return what is furthest off, if anything is."""
    if missing := got.keys() - expected.keys():
        return f"has {missing}"
    for key, value in got.items():
        start = starts[key[0]].get(key[1]) if isinstance(key, tuple) else None
        has_start = start is not None and start.shape == value.shape
        moved = (expected[key] - whole(start) if has_start else expected[key]).norm()
        error = (value - expected[key]).norm()
        floor = expected[key].norm() * tolerance / 100 + 1e-6
        if not error <= tolerance * moved + floor:
            return f"{key} is off by {error:.3g}, and should have moved by {moved:.3g}"
    return None


_RECENT_RUNS = collections.deque(maxlen=2)


def outcome_of(program, parts, options, tolerance):
    """Return `right`, `refused`, `wrong` or `crashed`, with the details and the step."""
    plain, wrapped = Run(parts), Run(parts, options)
    # A slower rank may still need this one's model, so the collector must not free it yet.
    _RECENT_RUNS.append(wrapped)
    expected = results_of(program, plain)
    try:
        got = results_of(program, wrapped)
    except ezpz.EzpzError as error:
        return "refused", str(error), wrapped.step
    except Exception:  # noqa: BLE001
        return "crashed", traceback.format_exc(), wrapped.step
    wrong = difference(expected, got, plain.starts, max(tolerance, program.tolerance))
    return ("wrong", wrong, None) if wrong else ("right", "", None)


def run_programs(dtypes, names=None, hybrid=False, **options):
    """Run in each rank. Return the outcome of each program in each type."""
    os.environ["EZPZ_LOG_LEVEL"] = "ERROR"
    ezpz.setup_torch(timeout=120)
    device = ezpz.get_torch_device_type()
    if hybrid:
        names_of_mesh = {"mesh_dim_names": ("replicate", "shard")}
        options["device_mesh"] = ezpz.init_device_mesh_safe(device, (2, 2), **names_of_mesh)
    if device != "cpu":
        torch.set_default_device(ezpz.get_torch_device(as_torch_device=True))
    parts, outcomes = max(2, ezpz.get_world_size()), {}
    is_sharded = options["use_fsdp"] and ezpz.get_world_size() > 1
    for dtype in dtypes:
        own = options if dtype == "default" else options | {"dtype": dtype}
        for name in names or PROGRAMS:
            # Only FSDP computes in the type that it is given.
            tolerance = TOLERANCES[dtype if is_sharded else "fp32"]
            outcomes[name, dtype] = outcome_of(PROGRAMS[name], parts, own, tolerance)
            print(name, dtype, *outcomes[name, dtype], flush=True)
    return outcomes


def on_ranks_with(dtypes, names, options):
    return run_programs(dtypes, names, **options)


def check(program, mode, outcomes, delay=0):
    """Assert that all ranks were right, or were refused in time where the table allows it."""
    if mode in program.refused_under:
        assert {kind for kind, _, _ in outcomes} == {"refused"}, outcomes
        assert any(program.error in message for _, message, _ in outcomes), outcomes
        assert all(step < program.onset + 2 + delay for _, _, step in outcomes), outcomes
    else:
        assert all(kind == "right" for kind, _, _ in outcomes), "\n".join(o[1] for o in outcomes)
