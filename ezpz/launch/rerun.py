"""Turns a run record back into a launch, runs it, and says how it differs from the recorded one.

Someone else's record runs confined unless the user trusts it: its container sees the record's
folder, and neither the user's home nor their secrets.
"""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from pathlib import Path

from ezpz.cluster.allocation import hosts_only_allocation
from ezpz.common.arguments import means_project_image
from ezpz.common.errors import EzpzError
from ezpz.common.output import escape_one_line, list_briefly, print_log_line
from ezpz.common.secrets import HIDDEN, SecretLikelihood, secret_likelihood
from ezpz.common.text import get_nested
from ezpz.engines.base import Bind
from ezpz.launch.fabric_trial import plan_with_cached_fabric
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.prepare import PreparedLaunch, prepare_launch
from ezpz.launch.recorder import make_run_record
from ezpz.launch.request import LaunchRequest, RankCounts, RunOptions
from ezpz.launch.run import run_planned_launch
from ezpz.runs import compare, hf_revisions
from ezpz.runs.inputs import capture_git_state
from ezpz.runs.metrics import RecordedMetrics
from ezpz.runs.record import LIBRARY_VARIABLES, Record, find_stored_record, is_users_own_record
from ezpz.runs.rerun import RecordedRun, difference_lines
from ezpz.store import Store

_CLOCK_SKEW_SECONDS = 2


class Rerun:
    """Repeats a recorded run for `ezpz rerun`. The options in `typed` override the recorded ones.

    `env` must be this process's environment, which gets the recorded variables.
    """

    def __init__(self, source: Path, typed: LaunchRequest, env: MutableMapping[str, str]) -> None:
        self._source, self._typed, self._env = source, typed, env
        self._run = RecordedRun.open(source)
        self._directory = self._run.working_directory()
        for name in ("HOSTFILE", "EZPZ_HOME", "EZPZ_SITE"):  # The rerun changes its directory.
            value = env.get(name, "")
            if value[:1] not in ("", "~") and (name != "EZPZ_SITE" or value.endswith(".toml")):
                env[name] = os.path.abspath(value)  # noqa: PTH100
        self._is_own = not self._run.imported and is_users_own_record(self._run.record, Store())

    def reasons_to_confirm(self) -> list[str]:
        """Print what someone else's recorded run would do, and return why it needs consent."""
        if self._is_own:
            return []
        for line in self._run.rerun_preview_lines():
            print_log_line(f"The record's {escape_one_line(line)}")
        typed = self._typed.command, self._typed.exports, self._typed.binds
        return list(self._run.security_concerns(self._source, *typed, self._env))

    def prepare(self, is_trusted: bool, dry_run: bool) -> tuple[PreparedLaunch, LaunchPlan]:
        """Enter a recorded run's directory, plan its repeat, and print what differs from then."""
        run, env = self._run, self._env
        request = request_from_record(run, self._typed, env)
        if not (self._is_own or is_trusted):
            note = "It sees its own folder, but not your home or secrets, unless you add --trust."
            print_log_line(note)
            home = run.folder / ".ezpz-home"
            models = [] if dry_run else self._make_home(home)
            binds = [*(f"{path}:{path}:ro" for path in models), *request.binds]
            request = request._replace(binds=binds, auto_bind=False, untrusted_home=str(home))
        self._directory.mkdir(parents=True, exist_ok=True)  # git does not keep an empty one.
        os.chdir(self._directory)
        env["PWD"] = str(self._directory)
        for name, value in run.numerics_variables(with_paths=self._is_own).items():
            env.setdefault(name, value)
        available = len(hosts_only_allocation(env, request.hostfile).hosts)
        counts = _rank_counts(run.record, request.counts, available)
        prepared = prepare_launch(request._replace(counts=counts, may_query_nodes=not dry_run), env)
        plan = plan_with_cached_fabric(prepared)
        differences = self._differences(prepared, plan)
        _print_differences(differences)
        if not differences:
            print_log_line("Nothing differs from the record.")
        for line in run.uncompared_inputs():
            print_log_line(line)
        return prepared, plan

    def _make_home(self, home: Path) -> list[str]:
        """Make a confined run's home, and return the paths of the models linked into it."""
        try:
            if home.is_symlink():
                home.unlink()
            home.mkdir(exist_ok=True)
            (home / ".gitignore").unlink(missing_ok=True)
            (home / ".gitignore").write_text("*\n")
            return hf_revisions.link_hf_revisions(self._run.hf_revisions, self._env, home)
        except OSError as error:
            remedy = "copy the folder, or add --trust"
            raise EzpzError(f"cannot make {home} ({error.strerror}); {remedy}") from None

    def _differences(self, prepared: PreparedLaunch, plan: LaunchPlan) -> list[str]:
        run, is_confined = self._run, bool(prepared.request.untrusted_home)
        old, new = run.record, make_run_record(prepared, plan)
        env = {**self._env, **prepared.request.exports}
        lines = run.code_differences(plan.command, env) + run.input_differences()
        lines += hf_revisions.hf_cache_changes(run.hf_revisions, env, checks_refs=not is_confined)
        if not (old["image"] and old["image"]["sha256"]):
            lines.append("the run was in no pinned image, so its software may differ")
        if "inputs" not in old:
            for name in list(filter(re.compile(LIBRARY_VARIABLES).fullmatch, new["variables"])):
                del new["variables"][name]
        then, now = _settings(old, run.relocate_path), _settings(new, str)
        binds = list(map(str, run.binds(())))
        if len(binds) == len(Bind.parse_all(old["binds"])):
            then["binds"] = " ".join(binds)
        if is_confined:  # The binds for its models are no difference.
            now["binds"] = " ".join(bind for bind in new["binds"] if bind in binds)
        return lines + difference_lines(then, now)

    def run_and_compare(
        self,
        prepared: PreparedLaunch,
        plan: LaunchPlan,
        record_file: Path | None,
        options: compare.CompareOptions,
    ) -> tuple[int, bool]:
        """Repeat the run, and return its exit status and whether its metrics match the old ones."""
        run, overrides = self._run, {}
        if run.imported:  # git must not run in someone else's folder.
            env = {**self._env, **prepared.request.exports}
            overrides["code"] = capture_git_state(self._directory, plan.command, env, run.root)
        old, run_options = RecordedMetrics(run.record, run.folder), RunOptions(record=record_file)
        with tempfile.TemporaryDirectory(prefix="ezpz-metrics-") as copies:
            with old.guard_against_overwrite(Path(copies)):
                started = time.time() - _CLOCK_SKEW_SECONDS
                stale = old.current_line_hashes()  # The rerun may continue these files.
                outcome = run_planned_launch(prepared, plan, run_options, overrides)
            record = find_stored_record(Store(), plan.run_id) or {}
            new = RecordedMetrics(record, run.folder)
            if why := _why_nothing_to_compare(old, new, record):
                verdict = compare.no_comparison_verdict(why)
            else:
                since = run.record.get("metrics_since", 0)
                saved = get_nested(run.record, "outcome", "status")  # Its type is not checked.
                fresh = (line for line in new.lines() if hash(line) not in stale)
                status = saved if isinstance(saved, int) else None
                then = compare.RunMetrics(old.lines(), since, status)
                now = compare.RunMetrics(fresh, started, outcome.status)
                verdict = compare.compare_metrics(then, now, options)
        used = (record.get("inputs") or {}).get("hub", {})
        _print_differences(hf_revisions.hf_revision_changes(run.hf_revisions, used))
        for line in verdict.lines:
            print_log_line(line, "I" if verdict.is_same else "W")
        return outcome.status, verdict.is_same


def request_from_record(
    run: RecordedRun, typed: LaunchRequest, env: Mapping[str, str]
) -> LaunchRequest:
    """Complete the user's launch options with a recorded run's image, command, `-x` and binds."""
    record, image, exports = run.record, run.image_reference(), {}
    if image and means_project_image(image):
        # A launch would build it, and so run the record's code on the host. No image has this name.
        Store().resolve(image)  # This raises.
    if not typed.command and any(HIDDEN in word for word in record["command"]):
        raise EzpzError(
            "the recorded command held a secret, which was not kept; give it again after --, "
            "and if it was none, list its option under not_secrets in ezpz.toml"
        )
    for name, value in record["exports"].items():
        if HIDDEN not in value:
            exports[name] = run.relocate_path(value)
        elif name in env:
            exports[name] = env[name]
        # A run can often do without a token. Anything else may have been a setting.
        elif name not in typed.exports and secret_likelihood(name) < SecretLikelihood.SURE:
            remedy = f"give it with -x {name}=VALUE"
            raise EzpzError(f"the run's {name} was taken for a secret, and not kept; {remedy}")
    return typed._replace(
        command=typed.command or list(map(run.relocate_path, record["command"])),
        exports={**exports, **typed.exports},
        binds=[*map(str, run.binds(typed.binds)), *typed.binds],
        gpu=typed.gpu or ("none" if record["gpu"] == "none" else None),
        image=image,
        once_per_node=record.get("once_per_node"),
        independent=record.get("independent", True),  # Earlier releases did not check.
    )


def _rank_counts(record: Record, typed: RankCounts, available_nodes: int) -> RankCounts:
    """Keep the number of ranks, and also that of nodes if there are enough, unless told not to."""
    nodes = record["layout"]["nodes"]
    ranks = nodes * record["layout"]["ranks_per_node"]
    if typed.ranks or (typed.per_node and typed.nodes):
        return typed
    if typed.per_node or typed.nodes:
        return typed._replace(ranks=ranks)
    return RankCounts(ranks, nodes=nodes if nodes <= available_nodes else None)


def _settings(record: Record, relocate: Callable[[str], str]) -> dict[str, object]:
    """Return what is compared of two records, apart from their files, as one flat table."""
    table = {"ezpz": record["ezpz"], "hosts": record["hosts"]}
    table["directory"] = relocate(record["directory"])
    table |= {name: " ".join(map(relocate, record[name])) for name in ("command", "binds")}
    variables = {k: relocate(v) for k, v in (record["variables"] | record["exports"]).items()}
    return {**table, **record["layout"], **record["machine"], **variables}


def _print_differences(lines: Iterable[str]) -> None:
    for line in lines:
        print_log_line(f"Differs from the record: {escape_one_line(line)}", "W")


def _why_nothing_to_compare(old: RecordedMetrics, new: RecordedMetrics, record: Record) -> str:
    if old.lost:
        return f"the run's metrics in {list_briefly(old.lost)} are gone or overwritten"
    if not old.files:
        return "the record has no metrics; ezpz.History logs them"
    if not record:
        return "the store could not take the rerun's record; see EZPZ_HOME"
    return "" if new.files else "the rerun logged no metrics"
