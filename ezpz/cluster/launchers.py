"""Builds the command lines of launchers: the programs, like mpiexec, that start tasks on nodes.

Each MPI's mpiexec has its own options, and so its own class. A scheduler's launcher, such as srun,
is in that scheduler's file. `allocation.find_launcher` chooses among them.
"""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from ezpz.cluster.cpu_binding import CpuBinding
from ezpz.common.commands import find_program_copies, node_module_argv, run_command
from ezpz.common.environment import ADDRESS_VARIABLE, read_positive_number

DEFAULT_START_TIMEOUT = 300


def start_timeout(env: Mapping[str, str]) -> float:
    """Return how many seconds the nodes may take to answer once a launcher has been started."""
    return read_positive_number(env, "EZPZ_START_TIMEOUT", DEFAULT_START_TIMEOUT)


class LauncherStep(NamedTuple):
    """What one run of srun or mpiexec is to start: `per_node` tasks on each of `hosts`."""

    hosts: Sequence[str]
    per_node: int
    hostfile: str | None
    """Where the caller will write `Launcher.hostfile_text`. None on a standalone machine."""
    env_names: Sequence[str] = ()
    binding: CpuBinding | None = None
    wants_pmi2: bool = False
    flags: Sequence[str] = ()
    """The user's own flags for the launcher, which will follow ours."""
    is_reordered: bool = False
    """Whether the hosts are not in the job's order, as when a spare has taken a node's place."""

    @property
    def total_tasks(self) -> int:
        """The number of tasks on all hosts together."""
        return len(self.hosts) * self.per_node


class Launcher:
    """A program that starts tasks on a job's nodes, such as srun or mpiexec."""

    name: ClassVar[str]
    rank_variable: ClassVar[str]
    banner: ClassVar[str] = ""
    """A pattern that recognises this mpiexec in the output of `--version`."""
    host_line: ClassVar[str] = "{host}"

    def __init__(self, program: str) -> None:
        self.program = program

    def argv(self, step: LauncherStep) -> list[str]:
        """Return the launcher's command line, up to the command that the tasks will run."""
        raise NotImplementedError

    def extra_rank_env(self, step: LauncherStep) -> Mapping[str, str]:
        """Return the environment variables that ranks need beyond those that the launcher sets."""
        return {}

    def hostfile_text(self, step: LauncherStep) -> str:
        """Return the contents of a hostfile in this launcher's format."""
        lines = (self.host_line.format(host=host, slots=step.per_node) for host in step.hosts)
        return "\n".join(lines) + "\n"

    def applies_cpu_binding(self, binding: CpuBinding) -> bool:
        """Return whether srun or mpiexec applies this CPU binding. If not, ezpz pins the ranks."""
        return False

    def intercepts_argument(self, word: str) -> bool:
        """Return whether the launcher would take this word of the user's command for its own."""
        return word in (":", "")


class PalsLauncher(Launcher):
    """The mpiexec of HPE Cray's PALS, as on Aurora and Polaris."""

    name, rank_variable, banner = "pals", "PALS_RANKID", r"mpiexec version \d"

    def argv(self, step: LauncherStep) -> list[str]:
        binding = step.binding or CpuBinding("depth", "depth", depth=8)
        # By default PALS copies the executable to the nodes, away from its libraries.
        argv = [self.program, "--envall", "--line-buffer", "--no-transfer"]
        argv += [f"--np={step.total_tasks}", f"--ppn={step.per_node}"]
        if step.hostfile:
            argv.append(f"--hostfile={step.hostfile}")
        argv.append(f"--cpu-bind={binding.text if self.applies_cpu_binding(binding) else 'none'}")
        return [*argv, f"--depth={binding.depth}"] if binding.depth else argv

    def applies_cpu_binding(self, binding: CpuBinding) -> bool:
        # PALS's default depth is 1, where ezpz's is an even share.
        return binding.kind != "depth" or binding.depth is not None


class HydraLauncher(Launcher):
    """The mpiexec of MPICH, which is called Hydra."""

    name, rank_variable, banner, host_line = "hydra", "PMI_RANK", "HYDRA", "{host}:{slots}"

    def argv(self, step: LauncherStep) -> list[str]:
        hosts = ["-f", step.hostfile] if step.hostfile else ["-hosts", "localhost"]
        return [self.program, "-genvall", *hosts, "-n", str(step.total_tasks)]


class IntelMpiLauncher(Launcher):
    """The mpiexec of Intel MPI, told to place ranks as ezpz asks, not as the scheduler does."""

    name, rank_variable, banner = "hydra", "PMI_RANK", r"Intel\(R\) MPI"

    def argv(self, step: LauncherStep) -> list[str]:
        hosts = ["-f", step.hostfile] if step.hostfile else ["-hosts", "localhost"]
        pinning = ["I_MPI_PIN=0"] if step.binding else []
        argv = ["env", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT=0", *pinning, self.program, "-genvall"]
        return [*argv, *hosts, "-ppn", str(step.per_node), "-n", str(step.total_tasks)]


class OpenMpiLauncher(Launcher):
    """The mpiexec of Open MPI."""

    name, rank_variable, banner = "openmpi", "OMPI_COMM_WORLD_RANK", r"OpenRTE|Open MPI"
    host_line = "{host} slots={slots}"

    def argv(self, step: LauncherStep) -> list[str]:
        argv = [self.program, "-n", str(step.total_tasks), "--oversubscribe", "--bind-to", "none"]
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
        # Open MPI takes --mca and the like from anywhere on the line.
        return super().intercepts_argument(word) or bool(re.fullmatch(r"--?(\w*mca|am|tune)", word))


class LocalLauncher(Launcher):
    """ezpz's own launcher, which starts the tasks on this machine and needs no MPI."""

    name, rank_variable = "local", "EZPZ_TASK"

    def argv(self, step: LauncherStep) -> list[str]:
        return [*node_module_argv("ezpz.node.local_launcher"), str(step.total_tasks)]

    def intercepts_argument(self, word: str) -> bool:
        return False


MPI_LAUNCHERS = (PalsLauncher, HydraLauncher, IntelMpiLauncher, OpenMpiLauncher)


def find_mpi_launchers() -> Iterator[Launcher]:
    """Yield a launcher for each known mpiexec on PATH, recognised by its `--version`."""
    found = find_program_copies("mpiexec", "mpirun", "mpiexec.hydra", "mpiexec.openmpi")
    for program in map(Path, found):
        try:
            answer = run_command([program, "--version"], timeout=30)
        except (OSError, subprocess.TimeoutExpired):
            continue
        for kind in MPI_LAUNCHERS:
            if re.search(kind.banner, answer.stdout + answer.stderr):
                # Open MPI takes its prefix from its path, and aborts on `/bin/mpiexec`.
                yield kind(str(program.parent.resolve() / program.name))
