"""How long nodes may take to answer, and what to say when they do not."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from ezpz.cluster.cpu_binding import CpuBinding
from ezpz.common.commands import find_programs, node_module_argv
from ezpz.common.environment import ADDRESS_VARIABLE, read_positive_number

# MERGED ezpz.cluster.launchers
# The dialects of srun and mpiexec. Each turns a layout into the words before a command.


class LauncherStep(NamedTuple):
    """One start of a launcher."""

    hosts: Sequence[str]
    per_node: int
    hostfile: str | None
    """Where the caller will write `Launcher.hostfile_text`. None on a lone machine."""
    env_names: Sequence[str] = ()
    binding: CpuBinding | None = None
    wants_pmi2: bool = False
    flags: Sequence[str] = ()
    """The user's own for the launcher, which will follow ours."""

    @property
    def tasks(self) -> int:
        return len(self.hosts) * self.per_node


@dataclass(frozen=True)
class Launcher:
    program: str

    name: ClassVar[str]
    rank_variable: ClassVar[str]
    banner: ClassVar[str] = ""
    host_line: ClassVar[str] = "{host}"

    def argv(self, step: LauncherStep) -> list[str]:
        raise NotImplementedError

    def variables(self, step: LauncherStep) -> Mapping[str, str]:
        """Return what the ranks should be told of the step, beyond what the launcher sets."""
        return {}

    def hostfile_text(self, step: LauncherStep) -> str:
        lines = (self.host_line.format(host=host, slots=step.per_node) for host in step.hosts)
        return "\n".join(lines) + "\n"

    def binds(self, binding: CpuBinding) -> bool:
        """Whether the launcher applies this binding. The agents apply any other."""
        return False

    def intercepts_argument(self, word: str) -> bool:
        """Whether the launcher would act on this word of the command, not pass it on."""
        return word in (":", "")


class PalsLauncher(Launcher):
    name = "pals"
    rank_variable = "PALS_RANKID"
    banner = r"mpiexec version \d"

    def argv(self, step: LauncherStep) -> list[str]:
        binding = step.binding or CpuBinding("depth", "depth", depth=8)
        return [
            # By default PALS copies the executable to the nodes, away from its libraries.
            *(self.program, "--envall", "--line-buffer", "--no-transfer"),
            f"--np={step.tasks}",
            f"--ppn={step.per_node}",
            *([f"--hostfile={step.hostfile}"] if step.hostfile else []),
            f"--cpu-bind={binding.text if self.binds(binding) else 'none'}",
            *([f"--depth={binding.depth}"] if binding.depth else []),
        ]

    def binds(self, binding: CpuBinding) -> bool:
        # Its own default depth is 1, where ezpz's is an even share.
        return binding.kind != "depth" or binding.depth is not None


class HydraLauncher(Launcher):
    name = "hydra"
    rank_variable = "PMI_RANK"
    banner = "HYDRA"
    host_line = "{host}:{slots}"

    def argv(self, step: LauncherStep) -> list[str]:
        placement = ["-f", step.hostfile] if step.hostfile else ["-hosts", "localhost"]
        return [self.program, "-genvall", *placement, "-n", str(step.tasks)]


class IntelMpiLauncher(Launcher):
    """A Hydra whose hostfile has no counts, and which prefers the scheduler's placement."""

    name = "hydra"
    rank_variable = "PMI_RANK"
    banner = r"Intel\(R\) MPI"

    def argv(self, step: LauncherStep) -> list[str]:
        return [
            *("env", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT=0"),
            *(["I_MPI_PIN=0"] if step.binding else []),
            *(self.program, "-genvall"),
            *(["-f", step.hostfile] if step.hostfile else ["-hosts", "localhost"]),
            *("-ppn", str(step.per_node), "-n", str(step.tasks)),
        ]


class OpenMpiLauncher(Launcher):
    name = "openmpi"
    rank_variable = "OMPI_COMM_WORLD_RANK"
    banner = r"OpenRTE|Open MPI"
    host_line = "{host} slots={slots}"

    def argv(self, step: LauncherStep) -> list[str]:
        argv = [self.program, "-n", str(step.tasks), "--oversubscribe", "--bind-to", "none"]
        if os.getuid() == 0:
            argv.append("--allow-run-as-root")
        if step.hostfile:
            argv += ["--hostfile", step.hostfile, "--map-by", f"ppr:{step.per_node}:node"]
            # Only named variables reach other nodes.
            for name in sorted({*step.env_names, ADDRESS_VARIABLE} - {"HOSTNAME", "_"}):
                if name.isidentifier():
                    argv += ["-x", name]
        return argv

    def intercepts_argument(self, word: str) -> bool:
        # It takes --mca and its kin from anywhere on the line.
        return super().intercepts_argument(word) or bool(re.fullmatch(r"--?(\w*mca|am|tune)", word))


class LocalLauncher(Launcher):
    """Starts the tasks on this machine, with no MPI."""

    name = "local"
    rank_variable = "EZPZ_TASK"

    def argv(self, step: LauncherStep) -> list[str]:
        return [*node_module_argv("ezpz.node.local_launcher"), str(step.tasks)]

    def intercepts_argument(self, word: str) -> bool:
        return False


_MPI_DIALECTS = (PalsLauncher, HydraLauncher, IntelMpiLauncher, OpenMpiLauncher)
_MPI_PROGRAMS = ("mpiexec", "mpirun", "mpiexec.hydra", "mpiexec.openmpi")


def find_mpi_launchers() -> Iterator[Launcher]:
    for program in find_programs(*_MPI_PROGRAMS):
        try:
            answer = subprocess.run(
                [program, "--version"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=30,
            )
        except (OSError, subprocess.TimeoutExpired):
            continue
        for dialect in _MPI_DIALECTS:
            if re.search(dialect.banner, answer.stdout + answer.stderr):
                # Open MPI takes its prefix from its path, and aborts on `/bin/mpiexec`.
                yield dialect(str(Path(program).parent.resolve() / Path(program).name))


# MERGED ezpz.cluster.startup
# How long nodes may take to answer, and what to say when they do not.

DEFAULT_START_TIMEOUT = 300


def start_timeout() -> float:
    return read_positive_number(os.environ, "EZPZ_START_TIMEOUT", DEFAULT_START_TIMEOUT)
