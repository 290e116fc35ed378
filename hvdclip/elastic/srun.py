"""Makes the tasks of a plain `srun` one job of fixed size, over Gloo, whatever its --mpi is.

Rank 0 serves the store, at a port that follows from the step's number.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shutil
import socket
import time

from hvdclip.cgroups import usable_cores
from hvdclip.clock import AwakeClock
from hvdclip.distributed import network, slurm
from hvdclip.distributed.horovod.loading import horovod_is_running
from hvdclip.elastic import environment, rendezvous, store
from hvdclip.elastic.environment import Starter
from hvdclip.errors import JobStop, UserError

_PORT = "HVDCLIP_PORT"
_FIRST_PORT, _PORTS = 20_000, 10_000  # Below those that the kernel hands out.
_SCOPE = "hvdclip_srun"
_SECONDS_TO_START = 300
# These start workers of their own within a step.
_OF_ANOTHER_STARTER = {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALRANKID", "WORLD_SIZE"}


def connect_tasks() -> None:
    """Every task must call it. It does nothing in any other process, or the second time."""
    if not _is_an_unconnected_task():
        return
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
    port = os.environ.get(_PORT) or str(_FIRST_PORT + (job * 101 + step) % _PORTS)
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise UserError(f"{_PORT} is {port!r}, but needs a port number.")
    names, address = [f"task{job}.{step}.{x}" for x in range(size)], _store_address(rank)
    if rank == 0:
        _serve(address, int(port), names)
    interface = os.environ.setdefault("HOROVOD_GLOO_IFACE", network.interface_towards(address))
    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    # As under the launcher, each is its own host to Horovod, which suits any --distribution.
    os.environ.update(rendezvous.place_settings([rank, size, 0, 1, rank, size]))
    os.environ.update(rendezvous.settings_for(address, int(port)), HOROVOD_HOSTNAME=names[rank])
    os.environ[environment.SLOT] = os.environ["SLURM_LOCALID"]
    os.environ[environment.SRUN_SHARING] = str(_tasks_sharing_cores())
    network.raise_open_file_limit()
    if rank > 0:
        _await_store(names[0], f"{address}:{port}")


def _is_an_unconnected_task() -> bool:
    # In a container without Slurm's commands, the tasks can still find each other through MPI.
    started_by, can_ask_slurm = environment.starter(), shutil.which("scontrol") is not None
    return (
        os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
        and "SLURM_STEP_NODELIST" in os.environ
        and (started_by is Starter.NONE or (started_by.uses_mpi and can_ask_slurm))
        and not _OF_ANOTHER_STARTER & os.environ.keys()
        and not horovod_is_running()
        and importlib.util.find_spec("horovod") is not None
    )


def _store_address(rank: int) -> str:
    """Rank 0 is on the step's first node."""
    if os.environ["SLURM_STEP_NUM_NODES"] == "1":
        return "127.0.0.1"
    nodes = slurm.node_names(os.environ["SLURM_STEP_NODELIST"])
    is_first = os.environ["SLURM_NODEID"] == "0"
    if rank == 0 and not is_first:
        raise UserError("task 0 must run on the step's first node. Use another --distribution.")
    # A machine's own name often stands for a loopback address there.
    (address,) = slurm.node_addresses(nodes[1] if is_first else nodes[0]).values()
    return network.listening_address([address], None) if is_first else socket.gethostbyname(address)


def _serve(address: str, port: int, names: list[str]) -> None:
    from hvdclip.elastic.store_server import Meeting, StoreHandler, StoreServer

    try:
        server = StoreServer((address, port), StoreHandler)
    except OSError as error:
        raise UserError(
            f"cannot listen on {address}:{port} ({error.strerror}). Set {_PORT} to a free port."
        ) from None
    server.meeting = Meeting(names)
    server.cache[_SCOPE] = {names[0]: b"serving"}
    server.start()


def _await_store(key: str, place: str) -> None:
    """The key tells this step's store from another program's on the same port."""
    waited = AwakeClock(longest_gap=10)
    while waited() < _SECONDS_TO_START:
        with contextlib.suppress(store.DriverLost):
            if store.get(_SCOPE, key) == "serving":
                return
        time.sleep(0.2)
    del os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]  # The message must not go to that store.
    raise JobStop(f"rank 0 does not answer at {place}. Look for its error above.")


def _tasks_sharing_cores() -> int:
    """It is 1 where Slurm has bound each task to cores of its own."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    tasks, cores = counts[int(os.environ["SLURM_NODEID"])], usable_cores()
    return min(tasks, -(-tasks * cores // int(os.environ.get("SLURM_CPUS_ON_NODE", cores))))
