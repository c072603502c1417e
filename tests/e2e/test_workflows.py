"""The action's and the workflows' shell steps, run for real by a stand-in for GitHub's runner."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from support import BIN, ROOT, run, write_program

from ezpz.images.recipe import parse_pins


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


class Runner:
    """It skips other people's actions, and steps with a condition."""

    def __init__(self, folder, **context):
        self.temp, self.context = folder / "runner", {"runner.temp": folder / "runner", **context}
        self.temp.mkdir()
        # As a checkout is: no venv, and no build products.
        ignored = shutil.ignore_patterns(".*", "__pycache__", "outputs", "logs", "dist")
        self.checkout = shutil.copytree(ROOT, folder / "checkout", ignore=ignored)
        (self.temp / "path").write_text(f"{Path(sys.base_prefix, 'bin')}\n")

    def expand(self, text, context):
        values = self.context | context
        return re.sub(r"\$\{\{ (.*?) \}\}", lambda match: str(values[match[1]]), str(text))

    def run_steps(self, steps, cwd, env=(), **context):
        """Return the result of the first step that fails, or of the last."""
        result = None
        for step in (step for step in steps if "run" in step and "if" not in step):
            own = {k: self.expand(v, context) for k, v in (dict(env) | step.get("env", {})).items()}
            path = [*reversed((self.temp / "path").read_text().splitlines()), os.environ["PATH"]]
            own |= {
                "PATH": ":".join([*path, str(BIN)]),  # The last, for Apptainer.
                "RUNNER_TEMP": self.temp,
                "GITHUB_ACTION_PATH": self.checkout,
                "GITHUB_OUTPUT": self.temp / "output",
                "GITHUB_PATH": self.temp / "path",
            }
            folder = Path(cwd, self.expand(step.get("working-directory", "."), context))
            shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
            if (result := run(*shell, cwd=folder, env=own, status=None, timeout=1500)).returncode:
                break
        return result

    def use_action(self, cwd, **given):
        action = load("action.yml")
        inputs = {name: about.get("default") for name, about in action["inputs"].items()} | given
        context = {f"inputs.{name}": value for name, value in inputs.items()}
        return self.run_steps(action["runs"]["steps"], cwd, **context)


def run_the_action_job(runner, engine):
    """Return the two results, having run the job's own check of the second."""
    (project := Path("it's a project").absolute()).mkdir()
    run("git", "init", project)
    _, passing, failing, check = load(".github/workflows/tests.yml")["jobs"]["action"]["steps"]
    first, second = (
        runner.use_action(project, engine=engine, **s["with"]) for s in (passing, failing)
    )
    assert first.returncode == 0 and "PASSED" in first.stdout, first.stderr
    assert "rank 1" in second.stderr.splitlines()[-1] and "Adding ezpz" not in second.stderr
    outcome = {"steps.failing.outcome": "failure" if second.returncode else "success"}
    assert runner.run_steps([check], project, **outcome).returncode == 0
    assert len({*(runner.temp / "output").read_text().splitlines()}) == 1
    return project


@pytest.mark.heavy
def test_the_action_under_apptainer(image, store, base_flags, tmp_path):
    runner = Runner(tmp_path)
    (runner.temp / "ezpz-home").mkdir()
    (runner.temp / "ezpz-home/cache").symlink_to(store.cache)
    os.environ.update({"EZPZ_BASE": base_flags[1]} if base_flags else {})
    run_the_action_job(runner, "apptainer")
    shutil.rmtree(runner.temp)


@pytest.mark.heavy
@pytest.mark.timeout(2400)
def test_a_release_of_the_cpu_image_then_the_action_from_its_cache(
    store, docker, registry, base_flags, tmp_path
):
    runner = Runner(tmp_path, **{"github.token": "a-token", "github.repository": "Lab/ezpz"})
    # A stand-in for GitHub's command, which knows no release at first.
    write_program(tmp_path / "bin/gh", f'echo "$*" >>{tmp_path}/gh; [ "$2" != view ]')
    os.environ.update({"EZPZ_BASE": base_flags[1]} if base_flags else {})
    os.environ.update(PATH=f"{tmp_path}/bin:{os.environ['PATH']}", DOCKER_CONFIG=str(tmp_path))
    os.environ.update(
        GITHUB_REF_NAME="v1", GITHUB_ACTOR="runner", EZPZ_HOME=f"{runner.temp}/ezpz-home"
    )
    workflow = load(".github/workflows/images.yml")
    for job in workflow["jobs"].values():
        env = workflow["env"] | job.get("env", {}) | {"REGISTRY": registry}
        result = runner.run_steps(job["steps"], runner.checkout, env, **{"matrix.vendor": "cpu"})
        assert result.returncode == 0, result.stderr
    calls = [line.split()[1] for line in (tmp_path / "gh").read_text().splitlines()]
    assert calls == ["view", "create", "upload"]
    pins = parse_pins((runner.checkout / "ezpz-cpu.lock").read_text())
    assert "torch" in pins and all(pin.hashes for pin in pins.values())
    docker("pull", f"{registry}/lab/ezpz:cpu-v1")

    # The next runner has only what the action caches.
    docker("system", "prune", "--all", "--force")
    shutil.rmtree(runner.temp / "ezpz-home/cache")
    run_the_action_job(runner, "docker")
    shutil.rmtree(runner.temp)
