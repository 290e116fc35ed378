"""Settings of the commands that set up and start workers."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import MAX_SECONDS, flag
from hvdclip.errors import UserError

_MAX_WORKERS = 65536


@dataclass(frozen=True, kw_only=True)
class InstallConfig:
    mpi: bool | None = flag(None, "Build with MPI as well as Gloo.", unset="if MPI is installed")
    nccl: bool | None = flag(
        None, "Build with NCCL for GPUs.", unset="if there is a GPU, or the installed build has it"
    )
    source: str | None = flag(None, "Horovod's source archive, for offline use.", unset="download")
    force: bool = flag(False, "Build again even if a cached wheel fits.")


@dataclass(frozen=True, kw_only=True)
class DoctorConfig:
    collective: bool = flag(True, "Start workers, on the GPUs if any, and check their sums.")


@dataclass(frozen=True, kw_only=True)
class DemoConfig:
    logs: str = flag("logs", "The folder of runs.", place="path")


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    num_proc: int | None = flag(
        None,
        "Workers to start with.",
        unset="every slot listed",
        minimum=1,
        maximum=_MAX_WORKERS,
        aliases=["-np"],
    )
    min_np: int = flag(1, "With fewer workers the job waits.", minimum=1, maximum=_MAX_WORKERS)
    max_np: int | None = flag(
        None, "The job grows up to this many.", unset="-np", minimum=1, maximum=_MAX_WORKERS
    )
    hosts: str | None = flag(
        None, "HOST:SLOTS,... reached over ssh.", unset="this machine", aliases=["-H"]
    )
    hostfile: str | None = flag(
        None, "A file of HOST:SLOTS lines, read again every second.", unset="none"
    )
    host_discovery_script: str | None = flag(
        None, "A command that prints HOST:SLOTS lines, run every second.", unset="none"
    )
    slots: int = flag(
        1, "The slots of a host that is listed without any.", minimum=1, maximum=_MAX_WORKERS
    )
    network_interface: str | None = flag(
        None, "The interface that a job on several hosts uses.", unset="the one that reaches them"
    )
    ssh_port: int | None = flag(
        None, "The hosts' ssh port.", unset="ssh's own", minimum=1, maximum=65535
    )
    ssh_identity_file: str | None = flag(None, "The private key for ssh.", unset="ssh's own")
    ssh_option: tuple[str, ...] = flag((), "Further ssh settings, each as NAME=VALUE.")
    heartbeat_timeout: float = flag(
        30.0, "Seconds of silence that end a worker.", minimum=1, maximum=MAX_SECONDS
    )
    start_timeout: float = flag(
        600.0, "Seconds to wait for all -np workers before starting with fewer.", minimum=0
    )
    elastic_timeout: float = flag(
        3600.0, "Seconds to wait for hosts below --min-np before saving and stopping.", minimum=0
    )
    worker_logs: str | None = flag(
        None,
        "The folder for each worker's log.",
        unset="workers/ in the run folder, or the cache",
        place="path",
    )

    def __post_init__(self) -> None:
        sources = [self.hosts, self.hostfile, self.host_discovery_script]
        if sum(x is not None for x in sources) > 1:
            raise UserError("give only one of -H, --hostfile and --host-discovery-script.")
        if self.num_proc is None and not any(sources):
            raise UserError("give the number of workers with -np, or their hosts with -H.")
        sizes = [x for x in (self.min_np, self.num_proc, self.max_np) if x is not None]
        if sizes != sorted(sizes):
            raise UserError("the worker counts must be in the order --min-np, -np, --max-np.")


@dataclass(frozen=True, kw_only=True)
class DrillConfig:
    num_proc: int = flag(
        3, "Workers, all on this machine.", minimum=2, maximum=_MAX_WORKERS, aliases=["-np"]
    )
    steps: int = flag(60, "How many of the run's first steps to compare.", minimum=20)
    tolerance: float | None = flag(
        None,
        "The largest relative difference that counts as rounding.",
        unset="measured on this run",
        minimum=0,
    )
    heartbeat_timeout: float = flag(
        5.0, "Seconds of silence that end a worker.", minimum=1, maximum=MAX_SECONDS
    )
    output: str | None = flag(None, "Keep the runs and drill.json here.", unset="keep nothing")
