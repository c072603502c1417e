"""What the observer publishes of real programs. These fail if torch changes what it reads."""

import json
import os
import sys
from pathlib import Path

import pytest
from ranks import free_port
from support import ezpz, run

from ezpz.node import hook
from ezpz.node.rank_errors import uncaught_exception

pytestmark = pytest.mark.slow

PRELUDE = """
import json, os, sys, time, torch, torch.distributed as dist

def facts():
    observer = sys.modules["_ezpz_observer"]._observer
    observer._groups._ask_at = 0
    seen = observer._facts["samples"]
    while observer._facts["samples"] < seen + 2:
        time.sleep(0.05)
    return dict(observer._facts)

def adam():
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.ones(3)
    return torch.optim.Adam([weight])
"""


@pytest.fixture
def observed(tmp_path):
    env = {"PYTHONPATH": hook.install_sitecustomize_hook(tmp_path, True, True), "RANK": 0}
    env |= {hook.TASK_VARIABLE: 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def observed(program, prelude=PRELUDE, **options):
        Path("program.py").write_text(prelude + program)
        return run(sys.executable, "-W", "error::UserWarning", "program.py", env=env, **options)

    return observed


def test_steps_saves_and_a_resume(observed):
    program = """
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
model = torch.nn.Linear(2, 2)
get_optimizer_state_dict(model, torch.optim.Adam(model.parameters()))  # It takes a step of its own.
assert facts()["steps"] == 0
class Subclass(torch.optim.Adam):
    @torch.no_grad()
    def step(self):
        super().step()
first, second = Subclass(adam().param_groups), adam()
first.state[first.param_groups[0]["params"][0]].update(
    step=torch.tensor(40.0), exp_avg=torch.zeros(3), exp_avg_sq=torch.zeros(3)
)
for step in range(5):
    first.step(), second.step()
    if step == 2:
        torch.save(first.state_dict(), "saved")
__import__("pickle").dumps([torch.save, os._exit, torch.ones(1)])
assert __import__("inspect").getfullargspec(torch.save).args[:2] == ["obj", "f"]
model.eval()
print(json.dumps(facts()))
"""
    facts = json.loads(observed(program).stdout)
    assert (facts["steps"], facts["resumed_from"], facts["saved_steps"]) == (5, 40, 3)
    assert facts["saving"] > 0 and facts["phase"] == "evaluating" and facts["world_size"] == 0
    assert facts["stack"].splitlines()[-1].endswith("in facts")


def test_collectives_that_are_entered_and_finished(observed):
    program = """
child = os.fork()
dist.init_process_group("gloo", rank=int(not child), world_size=2)
dist.all_reduce(torch.ones(1))
if not child:
    while not os.path.exists("go"):
        time.sleep(0.05)
    dist.all_reduce(torch.ones(1))
    facts()  # A forked rank has an observer of its own.
    while "a send or a receive" not in open(f"hook/facts/{os.getppid()}", errors="replace").read():
        time.sleep(0.05)
    dist.send(torch.ones(1), 0)
    os._exit(0)
seen = [facts()]
work = dist.all_reduce(torch.ones(1), async_op=True)
seen.append(facts())
open("go", "w").close()
work.wait()
print(json.dumps([*seen, facts()]))
work = dist.irecv(torch.ones(1), 1)
work.wait()
"""
    seen = json.loads(observed(program).stdout)
    counts = [(one["entered"], one["finished"], one["is_pending"]) for one in seen]
    assert counts == [({"0": 1}, 1, False), ({"0": 2}, 1, True), ({"0": 2}, 2, False)]
    assert seen[0]["world_size"] == 2


@pytest.mark.heavy
def test_compiling_and_scripting_work_as_without_it(observed):
    program = """
optimizer, graphs = adam(), []
def backend(graph, inputs):
    graphs.append(facts()["phase"])
    return graph
step = torch.compile(optimizer.step, backend=backend)
step(), step(), step()
before = len(graphs), facts()["steps"]
for _ in range(3):
    step(), facts()
assert (len(graphs), facts()["steps"]) == (before[0], before[1] + 3) and graphs[0] == "compiling"
model = torch.nn.Linear(2, 2)
torch.compile(lambda x: model.eval()(x), backend="eager", fullgraph=True)(torch.ones(2))
torch.jit.script(model).eval()
torch.compile(lambda x: torch.save(x + 1, 'saved'), backend='eager')(torch.ones(2))
"""
    observed(program)


def test_a_call_of_eval_in_every_step_begins_no_evaluation(observed):
    program = """
optimizer, teacher = adam(), torch.nn.Linear(1, 1)
for _ in range(3):
    teacher.eval(), optimizer.step()
teacher.eval()
assert facts()["phase"] == ""
"""
    observed(program)


def test_it_imports_no_torch_and_starts_no_thread_for_a_program_without(observed):
    program = "import os, sys; print('torch' in sys.modules, len(os.listdir('/proc/self/task')))"
    assert observed(program, prelude="").stdout == "False 1\n"


def test_a_torch_that_has_none_of_what_it_reads_is_left_to_run(observed):
    Path("torch.py").write_text("def save(): return 'saved'")
    result = observed("import torch; print(torch.save())", prelude="")
    assert (result.stdout, result.stderr) == ("saved\n", "")


def test_a_childs_exception_says_more_than_that_it_failed(observed, tmp_path):
    program = "import subprocess, sys; subprocess.run([sys.executable, '-c', '1 / 0'], check=True)"
    observed(program, prelude="", status=1)
    assert uncaught_exception(tmp_path, 0) == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "os._exit(3)"])
def test_the_uncaught_exception_is_noted_whatever_the_excepthook_does(observed, ending, tmp_path):
    program = f"import os, sys\ndef hook(*_): {ending}\nsys.excepthook = hook\nint('x')"
    observed(program, prelude="", status=None)
    assert uncaught_exception(tmp_path, 0).startswith("ValueError: invalid literal")
    (note,) = Path("hook/exceptions").iterdir()
    os.utime(note, (0, 0))
    assert uncaught_exception(tmp_path, 0) == ""


IMPORTS_QUIETLY = """
import gc, pathlib, sys
pathlib.Path("sympy.py").write_text("import gc; was_on = gc.isenabled()")
exec(sys.argv[1])
import sympy
print(sympy.was_on, gc.isenabled(), gc.get_freeze_count() > 1000)
"""


@pytest.mark.parametrize(
    ("before", "after"),
    [("", "True False"), ("gc.disable()", "False False"), ("gc.freeze()", "True True")],
)
def test_the_collector_is_off_for_a_large_import_and_then_as_the_program_had_it(before, after):
    result = ezpz("launch", "-np", 1, sys.executable, "-c", IMPORTS_QUIETLY, before)
    assert result.stdout == f"False {after}\n"


WALKS_A_RUNNING_THREAD = """
import gc, runpy, sys, threading, time
current_stacks = runpy.run_path(sys.argv[1])["_current_stacks"]

class LetsOthersRun:  # As a tensor does when it is freed.
    def __del__(self):
        time.sleep(0.0001)

def deep(depth):
    return deep(depth - 1) if depth else time.sleep(0.00005)

# Its variables lie where the frames of `deep` did.
exec(f"def wide(): {' = '.join(f'v{n}' for n in range(1000))} = 1.5; time.sleep(0.00005)")

def train():
    while True:
        deep(50), wide()

threading.Thread(target=train, daemon=True).start()
gc.set_threshold(20)
for _ in range(2000):
    garbage = LetsOthersRun()
    garbage.cycle = garbage
    del garbage
    assert all(frame.f_code for stack in current_stacks().values() for frame in stack)
    time.sleep(0.00005)
"""


def test_a_stack_can_be_read_while_its_thread_runs_on_and_garbage_is_due():
    run(sys.executable, "-c", WALKS_A_RUNNING_THREAD, Path(hook.__file__).with_name("observer.py"))
