"""Settings of the commands that set up and start workers."""

from __future__ import annotations

from dataclasses import dataclass, field

from hvdclip.config.fields import MAX_SECONDS, REQUIRED, flag
from hvdclip.errors import UserError

_MAX_WORKERS = 65536
_HEARTBEAT_HELP = "Seconds without a heartbeat after which a worker is killed and replaced."


@dataclass(frozen=True, kw_only=True)
class InstallConfig:
    mpi: bool | None = flag(
        None, "Build Horovod with MPI as well as Gloo.", unset="if MPI is installed"
    )
    nccl: bool | None = flag(
        None,
        "Build Horovod with NCCL, which GPU workers need.",
        unset="if there is a GPU, or the installed Horovod has NCCL",
    )
    source: str | None = flag(
        None, "The path of Horovod's source archive, for building offline.", unset="download"
    )
    force: bool = flag(False, "Build Horovod again even if a cached wheel fits.")


@dataclass(frozen=True, kw_only=True)
class DoctorConfig:
    collective: bool = flag(
        True, "Start workers, on the GPUs if there are any, and check their collective operations."
    )


@dataclass(frozen=True, kw_only=True)
class DemoConfig:
    logs: str = flag("logs", "The folder in which the demo's run is created.", place="path")


@dataclass(frozen=True, kw_only=True)
class HostsConfig:
    hosts: str | None = flag(
        None,
        "The hosts to start workers on over ssh, as HOST:SLOTS,... with one worker in each slot.",
        unset="this machine",
        aliases=["-H"],
    )
    hostfile: str | None = flag(
        None,
        "A file that lists the hosts as HOST:SLOTS lines, and is read again every second.",
        unset="none",
    )
    host_discovery_script: str | None = flag(
        None,
        "A command that prints the hosts as HOST:SLOTS lines, and is run every second.",
        unset="none",
    )
    slots: int | None = flag(
        None,
        "The number of workers on a Slurm node, or on a host that is listed without :SLOTS.",
        unset="a Slurm node's GPUs, or else 1",
        minimum=1,
        maximum=_MAX_WORKERS,
    )

    def __post_init__(self) -> None:
        if sum(x is not None for x in self.sources) > 1:
            raise UserError("give only one of -H, --hostfile and --host-discovery-script.")

    @property
    def sources(self) -> list[str | None]:
        return [self.hosts, self.hostfile, self.host_discovery_script]


@dataclass(frozen=True, kw_only=True)
class SshConfig:
    ssh_port: int | None = flag(
        None, "The port on which the hosts accept ssh.", unset="ssh's own", minimum=1, maximum=65535
    )
    ssh_identity_file: str | None = flag(
        None, "The private key with which ssh logs in to the hosts.", unset="ssh's own"
    )
    ssh_option: tuple[str, ...] = flag((), "Settings to pass to ssh with -o, each as NAME=VALUE.")


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    num_proc: int | None = flag(
        None,
        "The number of workers that the job starts with.",
        unset="every slot listed",
        minimum=1,
        maximum=_MAX_WORKERS,
        aliases=["-np"],
    )
    min_np: int = flag(
        1,
        "The fewest workers to run with. A job with fewer workers waits for more.",
        minimum=1,
        maximum=_MAX_WORKERS,
    )
    max_np: int | None = flag(
        None,
        "The most workers that the job grows to when hosts are added.",
        unset="-np",
        minimum=1,
        maximum=_MAX_WORKERS,
    )
    backend: str | None = flag(
        None,
        "Where the workers run: on this machine, on listed hosts, in a Slurm job or on Ray.",
        choices=["local", "ssh", "slurm", "ray"],
        unset="ssh with a list of hosts, slurm or ray within a job of theirs, or else local",
    )
    discovery: HostsConfig = field(default_factory=HostsConfig)
    ray_resources: tuple[str, ...] = flag(
        (),
        "The Ray resources that each worker reserves, such as GPU=1 CPU=8.",
        unset="GPU=1 if the cluster has a GPU, or else CPU=1",
    )
    network_interface: str | None = flag(
        None,
        "The network interface, such as eth0, over which the workers of several hosts connect.",
        unset="the interface that reaches the hosts",
    )
    ssh: SshConfig = field(default_factory=SshConfig)
    heartbeat_timeout: float = flag(30.0, _HEARTBEAT_HELP, minimum=1, maximum=MAX_SECONDS)
    start_timeout: float = flag(
        600.0, "Seconds to wait for all -np workers before the job starts with fewer.", minimum=0
    )
    elastic_timeout: float = flag(
        3600.0,
        "Seconds to wait with fewer than --min-np workers before the job saves and stops.",
        minimum=0,
    )
    warm_start: bool | None = flag(
        None,
        "Fork each worker from a process on its host that has already imported the libraries.",
        unset="on, except for a script",
    )
    worker_logs: str | None = flag(
        None,
        "The folder in which each worker's output is kept.",
        unset="workers/ in the run folder, or the cache",
        place="path",
    )

    def __post_init__(self) -> None:
        if self.backend not in (None, "ssh") and any(self.discovery.sources):
            raise UserError(f"--backend {self.backend} takes no list of hosts. Leave one out.")
        sizes = [x for x in (self.min_np, self.num_proc, self.max_np) if x is not None]
        if sizes != sorted(sizes):
            raise UserError("the worker counts must be in the order --min-np, -np, --max-np.")


@dataclass(frozen=True, kw_only=True)
class StopConfig:
    run: str = flag(REQUIRED, "The folder of the run to stop.", positional=True, place="path")


@dataclass(frozen=True, kw_only=True)
class ScaleConfig:
    run: str = flag(REQUIRED, "The folder of the run to resize.", positional=True, place="path")
    workers: int = flag(
        REQUIRED,
        "The number of workers to go on with.",
        positional=True,
        minimum=1,
        maximum=_MAX_WORKERS,
    )


@dataclass(frozen=True, kw_only=True)
class DrillConfig:
    num_proc: int = flag(
        3,
        "The number of workers in the drill, all on this machine.",
        minimum=2,
        maximum=_MAX_WORKERS,
        aliases=["-np"],
    )
    steps: int = flag(60, "How many steps of the run the drill trains and compares.", minimum=20)
    tolerance: float | None = flag(
        None,
        "The largest relative difference between the drill's runs that counts as rounding.",
        unset="measured by a control run",
        minimum=0,
    )
    heartbeat_timeout: float = flag(5.0, _HEARTBEAT_HELP, minimum=1, maximum=MAX_SECONDS)
    output: str | None = flag(
        None, "The folder in which to keep the drill's runs and drill.json.", unset="keep nothing"
    )
