"""What runs on a compute node: the agent, and the tasks of a launch. Standard library only."""

from pathlib import Path

TASK_SCRIPT = Path(__file__).with_name("task.sh")
LITERAL_PREFIX = "ezpz-literal="
"""Hides a word of the command from a launcher that would act on it. The agent strips it."""
FABRIC_FOLDER = "/.ezpz/fabric"
"""Where the host's fabric libraries appear in a container."""
GPU_RUNTIME_LIBRARIES = (
    *("libcuda", "libnvidia-", "libnccl.", "librccl.", "libamdhip", "libhsa-", "libamd_comgr"),
    *("librocprofiler", "librocm", "libdrm", "libze_"),
)
"""Libraries that torch loads from its own wheels or the engine brings, never the fabric."""


HF_REVISIONS_SUFFIX = ".hub"
"""Of the note, beside that of a launch's metrics, which lists the revisions that it used."""
SIGNAL_SUFFIX = ".signal"
"""Of the note that names the signal which ended a job, for a CLI that did not live to record it."""
