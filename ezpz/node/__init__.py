"""What runs on a compute node. It needs only the standard library, and must start quickly.

The launcher runs `task.sh` once for each rank. A node's first task becomes its `agent`, which takes
requests from the CLI. In a launch, `job` opens the `container` (with `binds` and `container_env`),
and `ranks` starts the ranks and passes `signals` to them. `stdio` carries their input and output,
which `output_folding` batches. `hook/` runs inside the ranks' own Pythons, and `rank_monitor`
reports what it sees. Each other file has one smaller feature, which only some jobs import.
"""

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
"""The suffix of the file in the store that lists the Hugging Face revisions a launch used."""
SIGNAL_SUFFIX = ".signal"
"""The suffix of the file in the store that names the signal which ended a launch."""
