"""How this process was started, as its environment tells."""

from __future__ import annotations

import importlib.util
import os
from typing import Literal

from hvdclip.errors import UserError

Starter = Literal["none", "mpi", "gloo", "elastic", "launcher"]

# Set by `hvdclip launch` for its workers.
JOB = "HVDCLIP_JOB"
SLOT = "HVDCLIP_SLOT"
HEARTBEAT_TIMEOUT = "HVDCLIP_HEARTBEAT_TIMEOUT"
FURTHEST_STEP = "HVDCLIP_FURTHEST_STEP"
RUN_EXISTS = "HVDCLIP_RUN_EXISTS"

# A silent host may only be paused. Where giving it up would end the job or lose its state, it gets
# this many heartbeat timeouts.
PAUSED_HOST_FACTOR = 10


def starter() -> Starter:
    if JOB in os.environ:
        return "launcher"
    if "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ:
        return "elastic" if os.environ.get("HOROVOD_ELASTIC") == "1" else "gloo"
    return "mpi" if {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"} & os.environ.keys() else "none"


def is_elastic() -> bool:
    return starter() in ("elastic", "launcher")


def job_has_begun() -> bool:
    """Whether `hvdclip launch` had seen a finished step when it started this worker."""
    return _first([FURTHEST_STEP], 0) > 0


def run_is_known_to_exist() -> bool:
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
    return _first([SLOT, "HOROVOD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"], 0)


def local_workers() -> int:
    if starter() == "launcher":
        return 1  # It has shared out the cores already.
    if os.environ.get("HOROVOD_GLOO_IFACE") == "lo":  # One machine, under any number of names.
        return announced_size()
    return _first(["HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"], 1)


def _first(names: list[str], default: int) -> int:
    return next((int(os.environ[x]) for x in names if os.environ.get(x, "").isdecimal()), default)


def refuse_unconnected_copies() -> None:
    """Several workers that cannot reach each other would each train alone, into one folder."""
    size = announced_size()
    if (size > 1 or starter() != "none") and importlib.util.find_spec("horovod") is None:
        raise UserError(
            f"this is one of {size} workers, but Horovod is not installed. "
            "Run `hvdclip install-horovod`, or start a single process."
        )
    if size > 1 and starter() == "none":
        raise UserError(
            f"this is one of {size} processes whose starter Horovod cannot use. "
            "Start them with `hvdclip launch`, horovodrun or mpirun."
        )
