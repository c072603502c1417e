"""What runs on each node during a launch. Standard library only."""

from pathlib import Path

RANK_SHIM = Path(__file__).with_name("task.sh")
LITERAL_PREFIX = "ezpz-literal="
"""Hides a word of the command from a launcher that would act on it. The keeper strips it."""
FABRIC_FOLDER = "/.ezpz/fabric"
"""Where the host's fabric libraries appear in a container."""
GPU_RUNTIMES = (
    *("libcuda", "libnvidia-", "libnccl.", "librccl.", "libamdhip", "libhsa-", "libamd_comgr"),
    *("librocprofiler", "librocm", "libdrm", "libze_"),
)
"""Libraries that torch loads from its own wheels or the engine brings, never the fabric."""
