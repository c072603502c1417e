"""Accounts for a run's time, from its submission to its end, over all its jobs and attempts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

CATEGORIES = {
    "queue": "queue",
    "staging": "staging",
    "startup": "start-up",
    "training": "training",
    "saving": "saving",
    "stalls": "stalls",
    "restarts": "restarts",
    "redone_steps": "redone steps",
    "other": "other",
}
"""Where the time can go: each key in `time_spent`, with its name for people."""


class AttemptTimes(NamedTuple):
    """When one attempt of a launch began and ended, in Unix time, and what its seconds went to."""

    began: float
    ended: float
    has_failed: bool = False
    staging: float = 0
    startup: float = 0
    training: float = 0
    saving: float = 0
    stalls: float = 0
    steps: int = 0
    resumed_from: int | None = None
    """How many steps the optimizer had taken before this attempt, if it keeps count."""
    unsaved_steps: int = 0
    """The steps after the last save."""


class QueueTimes(NamedTuple):
    """When a submitted run entered the queue and when its jobs began, in Unix time."""

    queued: Sequence[float] = ()
    """Its submission, and each `ezpz runs resume`."""
    job_starts: Sequence[float] = ()
    until: float | None = None
    """The present, if it is waiting for a job, or else when it was cancelled while it waited."""


def add_up_time(attempts: Sequence[AttemptTimes], queue: QueueTimes) -> dict[str, float]:
    """Return the seconds that a run has spent in each of `CATEGORIES`."""
    spent = dict.fromkeys(CATEGORIES, 0.0)
    attempts = sorted(attempts)
    earlier: AttemptTimes | None = None
    highest_step = 0
    for number, attempt in enumerate(attempts):
        ready = earlier.ended if earlier else min([attempt.began, *queue.queued])
        is_restart = bool(earlier and earlier.has_failed)
        # A run that has ended spends no time until it is resumed.
        ready = max([ready, *(moment for moment in queue.queued if moment <= attempt.began)])
        job_began = max([ready, *(one for one in queue.job_starts if one <= attempt.began)])
        spent["queue"] += job_began - ready
        before = max(0, attempt.began - job_began)
        if is_restart:
            spent["restarts"] += before + attempt.staging + attempt.startup
        else:
            # Between two launches of one job script, the user's own commands run.
            spent["other" if earlier and job_began == ready else "startup"] += before
            spent["staging"] += attempt.staging
            spent["startup"] += attempt.startup
        is_new_job = job_began > ready
        redone = 0
        if earlier and earlier.ended <= attempt.began and (is_restart or is_new_job):
            redone = earlier.unsaved_steps
            if attempt.resumed_from is not None and earlier.resumed_from is not None:
                redone = max(0, highest_step - attempt.resumed_from)
        else:
            highest_step = 0
        share = min(1, redone / attempt.steps) if attempt.steps else 0
        spent["redone_steps"] += share * attempt.training
        spent["training"] += (1 - share) * attempt.training
        spent["saving"] += attempt.saving
        spent["stalls"] += attempt.stalls
        known = attempt.staging + attempt.startup + attempt.training + attempt.saving
        rest = max(0, attempt.ended - attempt.began - known - attempt.stalls)
        spent["restarts" if attempt.has_failed and attempts[number + 1 :] else "other"] += rest
        highest_step = max(highest_step, (attempt.resumed_from or 0) + attempt.steps)
        if earlier and not attempt.steps:  # It has lost nothing more, and has redone nothing.
            attempt = earlier._replace(ended=attempt.ended, has_failed=attempt.has_failed)
        earlier = attempt
    if queue.until:
        waiting_since = max([earlier.ended if earlier else 0, *queue.queued])
        spent["queue"] += max(0, queue.until - waiting_since)
    return {name: round(seconds, 2) for name, seconds in spent.items()}


def format_duration(seconds: float) -> str:
    """Return a length of time in the unit that suits it, as in `42 s`, `3.5 min` or `1.2 h`."""
    for least, size, unit in ((2 * 86400, 86400, "d"), (5400, 3600, "h"), (100, 60, "min")):
        if seconds >= least:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def describe_time(spent: Mapping[str, float]) -> list[str]:
    """Return a line with a run's whole time and the share that trained, and one for each part."""
    if not (total := sum(spent.values())):
        return []
    lines = [f"{format_duration(total)}, of which {spent['training'] / total:.0%} trained"]
    for key, name in CATEGORIES.items():
        if spent[key] >= 0.05:
            lines.append(f"  {name:<13}{format_duration(spent[key]):>9}{spent[key] / total:>6.0%}")
    return lines


def draw_time(spent: Mapping[str, float]) -> str:
    """Return an SVG picture of where a run's time went, with a bar for each category."""
    total, longest = sum(spent.values()) or 1, max(spent.values()) or 1
    parts = []
    for row, (key, name) in enumerate(CATEGORIES.items()):
        top, width = 8 + 24 * row, 300 * spent[key] / longest
        colour = "#0072B2" if key == "training" else "#999999"
        label = f"{format_duration(spent[key])} ({spent[key] / total:.0%})"
        parts += [
            f'<text x="96" y="{top + 14}" text-anchor="end">{name}</text>',
            f'<rect x="104" y="{top}" width="{width:.1f}" height="18" fill="{colour}"/>',
            f'<text x="{110 + width:.1f}" y="{top + 14}">{label}</text>',
        ]
    size = f'width="530" height="{24 * len(CATEGORIES) + 12}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 13px sans-serif">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])


def add_time_to_report(report: Path, spent: Mapping[str, float]) -> None:
    """Append to a Markdown report a section on where the run's time went, with its picture."""
    if lines := describe_time(spent):
        (report.parent / "assets").mkdir(parents=True, exist_ok=True)
        (report.parent / "assets/time_spent.svg").write_text(draw_time(spent))
        picture = "![Where the time went](assets/time_spent.svg)"
        with report.open("a", encoding="utf-8") as file:
            file.write(f"\n## Time Spent\n\nThe run took {lines[0]}.\n\n{picture}\n")
