"""The dialects of srun and mpiexec. Each turns a layout into the words before a command."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.binding import Binding
from ezpz.cluster.hostlist import brief, fold
from ezpz.cluster.schedulers import SLURM
from ezpz.cluster.schedulers.base import JobResources
from ezpz.cluster.schedulers.slurm import StepSize, size_step
from ezpz.common.commands import find_program, find_programs, node_module_argv
from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.common.errors import EzpzError


class Step(NamedTuple):
    """One start of a launcher."""

    hosts: Sequence[str]
    per_node: int
    hostfile: str | None
    """Where the caller will write `Launcher.hostfile_text`. None on a lone machine."""
    env_names: Sequence[str] = ()
    binding: Binding | None = None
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

    def argv(self, step: Step) -> list[str]:
        raise NotImplementedError

    def variables(self, step: Step) -> Mapping[str, str]:
        """Return what the ranks should be told of the step, beyond what the launcher sets."""
        return {}

    def hostfile_text(self, step: Step) -> str:
        lines = (self.host_line.format(host=host, slots=step.per_node) for host in step.hosts)
        return "\n".join(lines) + "\n"

    def binds(self, binding: Binding) -> bool:
        """Whether the launcher applies this binding. The agents apply any other."""
        return False

    def misreads(self, word: str) -> bool:
        """Whether the launcher would act on this word of the command, not pass it on."""
        return word in (":", "")


@dataclass(frozen=True)
class Srun(Launcher):
    job: JobResources = field(default_factory=JobResources)
    env: Mapping[str, str] = field(default_factory=dict)

    name = "srun"
    rank_variable = "SLURM_PROCID"

    def _size(self, step: Step) -> StepSize:
        return size_step(self.job, self.env, step.hosts, step.per_node, step.flags)

    def variables(self, step: Step) -> Mapping[str, str]:
        return self._size(step).variables

    def hostfile_text(self, step: Step) -> str:
        repeats = step.per_node if self._size(step).lists_tasks else 1
        return "".join(f"{host}\n" * repeats for host in step.hosts)

    def argv(self, step: Step) -> list[str]:
        nodes, binding, size = fold(step.hosts), step.binding, self._size(step)
        placement = [
            f"--nodes={len(step.hosts)}",
            f"--ntasks={step.tasks}",
            f"--ntasks-per-node={step.per_node}",
            f"--nodelist={nodes if len(nodes) < 4096 else step.hostfile}",
            "--distribution=block",
        ]
        if size.lists_tasks:
            placement = [f"--nodelist={step.hostfile}", "--distribution=arbitrary"]
        return [
            *(["env", *(f"--unset={name}" for name in size.unset)] if size.unset else []),
            *(self.program, *placement, *size.options),
            *("--export=ALL", "--overlap", "--unbuffered"),
            # ezpz ends the ranks itself, gently.
            *("--kill-on-bad-exit=0", "--wait=0"),
            # The one process manager interface that an image's MPICH shares with every Slurm.
            *(["--mpi=pmi2"] if step.wants_pmi2 and "SLURM_MPI_TYPE" not in step.env_names else []),
            *([f"--cpu-bind={binding.text if self.binds(binding) else 'none'}"] if binding else []),
        ]

    def binds(self, binding: Binding) -> bool:
        return binding.kind == "other"


class Pals(Launcher):
    name = "pals"
    rank_variable = "PALS_RANKID"
    banner = r"mpiexec version \d"

    def argv(self, step: Step) -> list[str]:
        binding = step.binding or Binding("depth", "depth", depth=8)
        return [
            # By default PALS copies the executable to the nodes, away from its libraries.
            *(self.program, "--envall", "--line-buffer", "--no-transfer"),
            f"--np={step.tasks}",
            f"--ppn={step.per_node}",
            *([f"--hostfile={step.hostfile}"] if step.hostfile else []),
            f"--cpu-bind={binding.text if self.binds(binding) else 'none'}",
            *([f"--depth={binding.depth}"] if binding.depth else []),
        ]

    def binds(self, binding: Binding) -> bool:
        # Its own default depth is 1, where ezpz's is an even share.
        return binding.kind != "depth" or binding.depth is not None


class Hydra(Launcher):
    name = "hydra"
    rank_variable = "PMI_RANK"
    banner = "HYDRA"
    host_line = "{host}:{slots}"

    def argv(self, step: Step) -> list[str]:
        placement = ["-f", step.hostfile] if step.hostfile else ["-hosts", "localhost"]
        return [self.program, "-genvall", *placement, "-n", str(step.tasks)]


class IntelMpi(Launcher):
    """A Hydra whose hostfile has no counts, and which prefers the scheduler's placement."""

    name = "hydra"
    rank_variable = "PMI_RANK"
    banner = r"Intel\(R\) MPI"

    def argv(self, step: Step) -> list[str]:
        return [
            *("env", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT=0"),
            *(["I_MPI_PIN=0"] if step.binding else []),
            *(self.program, "-genvall"),
            *(["-f", step.hostfile] if step.hostfile else ["-hosts", "localhost"]),
            *("-ppn", str(step.per_node), "-n", str(step.tasks)),
        ]


class OpenMpi(Launcher):
    name = "openmpi"
    rank_variable = "OMPI_COMM_WORLD_RANK"
    banner = r"OpenRTE|Open MPI"
    host_line = "{host} slots={slots}"

    def argv(self, step: Step) -> list[str]:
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

    def misreads(self, word: str) -> bool:
        # It takes --mca and its kin from anywhere on the line.
        return super().misreads(word) or bool(re.fullmatch(r"--?(\w*mca|am|tune)", word))


class Local(Launcher):
    """Starts the tasks on this machine, with no MPI."""

    name = "local"
    rank_variable = "EZPZ_TASK"

    def argv(self, step: Step) -> list[str]:
        return [*node_module_argv("ezpz.node.spawn"), str(step.tasks)]

    def misreads(self, word: str) -> bool:
        return False


_MPI_DIALECTS = (Pals, Hydra, IntelMpi, OpenMpi)
_MPI_PROGRAMS = ("mpiexec", "mpirun", "mpiexec.hydra", "mpiexec.openmpi")
LAUNCHER_NAMES = tuple(dialect.name for dialect in (Srun, Pals, Hydra, OpenMpi, Local))


def find_launcher(
    allocation: Allocation, hosts: Sequence[str], wanted: str | None = None, in_image: bool = False
) -> Launcher:
    """Return the launcher named `wanted`, or else the one that suits the allocation."""
    only_here = list(hosts) == [allocation.local_host]
    if wanted not in (None, *LAUNCHER_NAMES):
        raise EzpzError(f"unknown launcher {wanted!r}; choose {', '.join(LAUNCHER_NAMES)}")
    if wanted == Local.name:
        if not only_here:
            raise EzpzError(
                f"the local launcher cannot start ranks on {brief(hosts)}; drop --launcher local"
            )
        return Local("")
    if wanted == Srun.name or (wanted is None and allocation.scheduler == SLURM.name):
        if allocation.scheduler != SLURM.name:
            raise EzpzError("srun needs a Slurm job; run under salloc or sbatch")
        if not (srun := find_program("srun")):
            raise EzpzError("this is a Slurm job but srun is not on PATH; load Slurm's module")
        return Srun(srun, allocation.resources, dict(os.environ))

    sites = allocation.site.launch.launcher if allocation.site and wanted is None else None
    fallback = None
    for launcher in _installed_mpi_launchers():
        if launcher.name in (wanted, sites):
            return launcher
        if wanted is None:
            # An image's MPICH cannot start under Open MPI, so look further for a Hydra.
            if not sites and not (in_image and isinstance(launcher, OpenMpi)):
                return launcher
            fallback = fallback or launcher
    if fallback:
        return fallback
    if wanted is None and only_here:
        return Local("")
    raise EzpzError(
        f"no {wanted or 'known'} mpiexec is on PATH to start ranks on {brief(hosts)}; "
        "load your site's MPI module, or install MPICH or Open MPI"
    )


def _installed_mpi_launchers() -> Iterator[Launcher]:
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
