"""How this process was started, as its environment tells."""

from __future__ import annotations

import enum
import importlib.util
import os

from hvdclip.cgroups import usable_cores
from hvdclip.elastic.position import position
from hvdclip.errors import UserError

# Set by `hvdclip launch` for its workers.
JOB = "HVDCLIP_JOB"
SLOT = "HVDCLIP_SLOT"
CORES = "HVDCLIP_CORES"
OWN_THREADS = "HVDCLIP_OWN_THREADS"
HEARTBEAT_TIMEOUT = "HVDCLIP_HEARTBEAT_TIMEOUT"
FURTHEST_STEP = "HVDCLIP_FURTHEST_STEP"
RUN_EXISTS = "HVDCLIP_RUN_EXISTS"
# Set in each task of a plain srun: how many tasks share the cores that it may use.
SRUN_SHARING = "HVDCLIP_SRUN_SHARING"

# A silent host may only be paused. Where giving it up would end the job or lose its state, it gets
# this many heartbeat timeouts.
PAUSED_HOST_FACTOR = 10


class Starter(enum.Enum):
    """What started this process."""

    NONE = enum.auto()
    MPI = enum.auto()
    HOROVODRUN = enum.auto()
    """Or srun, whose tasks `srun.connect_tasks` sets up as horovodrun would."""
    ELASTIC_HOROVODRUN = enum.auto()
    LAUNCHER = enum.auto()

    @property
    def uses_horovod(self) -> bool:
        return self is not Starter.NONE

    @property
    def uses_mpi(self) -> bool:
        return self is Starter.MPI

    @property
    def is_elastic(self) -> bool:
        """The job goes on when a worker dies, and takes new ones in."""
        return self in (Starter.ELASTIC_HOROVODRUN, Starter.LAUNCHER)

    @property
    def is_launcher(self) -> bool:
        """It hears heartbeats, kills stuck workers, replaces even the last, and shows stops."""
        return self is Starter.LAUNCHER

    @property
    def stops_through_the_store(self) -> bool:
        """It knows nothing of stops, so the workers tell each other through its store."""
        return self in (Starter.HOROVODRUN, Starter.ELASTIC_HOROVODRUN)

    @property
    def uses_horovods_driver(self) -> bool:
        """It gives a new worker its rank at once, and sends news to a server in each worker."""
        return self is Starter.ELASTIC_HOROVODRUN


def starter() -> Starter:
    if JOB in os.environ:
        return Starter.LAUNCHER
    if "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ:
        elastic = os.environ.get("HOROVOD_ELASTIC") == "1"
        return Starter.ELASTIC_HOROVODRUN if elastic else Starter.HOROVODRUN
    has_mpi = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"} & os.environ.keys()
    return Starter.MPI if has_mpi else Starter.NONE


def is_elastic() -> bool:
    return starter().is_elastic


def job_has_begun() -> bool:
    """Whether this call had finished a step, or ended, when the launcher started this worker."""
    return _first([FURTHEST_STEP], 0) > position.start_of_call


def job_is_past_this_call() -> bool:
    """Then this worker only takes the call's result from the others."""
    return _first([FURTHEST_STEP], 0) >= position.end_of_call


def run_is_known_to_exist() -> bool:
    """The launcher looks for the run folder of a `train` command, which is a single call."""
    return job_has_begun() or RUN_EXISTS in os.environ


def announced_rank() -> int:
    """The rank that the starter gave, or the last that a reset did."""
    return _first(["HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"], 0)


def announced_size() -> int:
    """How many workers were started, by Horovod's starters or by any other."""
    names = ["HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE"]
    return _first([*names, "SLURM_STEP_NUM_TASKS"], 1)


def speaks_for_the_job() -> bool:
    return announced_rank() == 0


def local_slot() -> int:
    """This worker's place on its machine."""
    names = [SLOT, "HOROVOD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"]
    return _first(names + ["SLURM_LOCALID"] * starter().uses_mpi, 0)


def gpu_is_chosen(visible: int) -> bool:
    """Whether a scheduler shows this worker only GPUs of its own."""
    if SRUN_SHARING not in os.environ:
        return visible == 1 and starter().uses_mpi
    is_per_task = "per_task" in os.environ.get("SLURMD_TRES_BIND", "")
    return is_per_task or visible == 1 < _first(["SLURM_GPUS_ON_NODE"], 1)


def local_workers() -> int:
    if starter().is_launcher:
        return 1  # It has shared out the cores already.
    if SRUN_SHARING in os.environ:
        return int(os.environ[SRUN_SHARING])
    if os.environ.get("HOROVOD_GLOO_IFACE") == "lo":  # One machine, under any number of names.
        return announced_size()
    return _first(["HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"], 1)


def own_cores() -> int:
    """This worker's part of the machine's."""
    return _first([CORES], max(1, usable_cores() // local_workers()))


def threads_are_chosen() -> bool:
    """Whether the user has set their number. The launcher sets it too, if the user has not."""
    return "OMP_NUM_THREADS" in os.environ and os.environ.get(OWN_THREADS) != "0"


def shorten_spinning() -> None:
    """Call it before torch is imported. Its idle threads would spin for milliseconds, on the cores
    that the loaders need. A tenth of this count slows a large model down."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "30000")


def _first(names: list[str], default: int) -> int:
    return next((int(os.environ[x]) for x in names if os.environ.get(x, "").isdecimal()), default)


def refuse_unconnected_copies() -> None:
    """Several workers that cannot reach each other would each train alone, into one folder."""
    size = announced_size()
    if (size > 1 or starter().uses_horovod) and importlib.util.find_spec("horovod") is None:
        raise UserError(
            f"this is one of {size} workers, but Horovod is not installed. "
            "Run `hvdclip install-horovod`, or start a single process."
        )
    if size > 1 and not starter().uses_horovod:
        raise UserError(
            f"this is one of {size} processes whose starter Horovod cannot use. "
            "Start them with `hvdclip launch`, srun, horovodrun or mpirun."
        )
