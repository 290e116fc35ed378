"""Runs workers on a Ray cluster, which supplies the slots and starts the agents, and no more.

Each slot is an idle actor that holds one worker's resources. Ray thus shares its nodes fairly with
other jobs, and the actors that it cannot place are what its autoscaler adds nodes for.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import logging
import os
import re
import threading
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from hvdclip.config.launcher import LaunchConfig
from hvdclip.distributed.network import is_local, listening_address
from hvdclip.errors import UserError
from hvdclip.launcher.backends.base import BOOT, Backend, Connection, ProcessConnection, Slot

log = logging.getLogger(__name__)

# A worker sees all of a node's GPUs, as NCCL's direct paths need, and takes its own by number.
_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_THREADS = "OMP_NUM_THREADS"  # Ray sets it in each actor, by that actor's own CPUs.


def is_the_plain_choice() -> bool:
    """This process was started by `ray job submit`."""
    return _JOB_CONFIG in os.environ


class _Placeholder:
    def locate(self) -> tuple[str, int | None]:
        """Its node, and the number by which torch knows its GPU there."""
        import ray

        gpus = [str(x) for x in ray.get_gpu_ids()]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        numbers = [visible.split(",").index(x) if visible else int(x) for x in gpus]
        return ray.get_runtime_context().get_node_id(), min(numbers, default=None)

    def hold(self) -> None:
        """Ends only with an error, when the actor is lost."""
        threading.Event().wait()


class _Relay(ProcessConnection):
    def __init__(self) -> None:
        # Ray kills an actor's children with it. Behind a shell, the workers live to save.
        command = ["sh", "-c", '"$@"; exit $?', "-", *BOOT]
        super().__init__(command, {k: x for k, x in os.environ.items() if k != _THREADS})


@dataclass(eq=False)
class _Reservation:
    actor: Any
    pending: Any
    """The call of `locate`, and then that of `hold`."""
    slot: Slot | None = None


class RayBackend(Backend):
    def __init__(self, config: LaunchConfig) -> None:
        if not (wanted := config.max_np or config.num_proc):
            raise UserError("give the number of workers to ask Ray for with -np or --max-np.")
        given = _read_resources(config.ray_resources)
        if is_the_plain_choice() and _THREADS not in os.environ[_JOB_CONFIG]:
            os.environ.pop(_THREADS, None)  # It is that of the actor that runs a submitted job.
        self._ray = ray = _connect_to_cluster()
        self._resources = given or {"GPU" if ray.cluster_resources().get("GPU") else "CPU": 1}
        described = " ".join(f"{name}={x:g}" for name, x in self._resources.items())
        log.info("Asking Ray for up to %d worker(s) with %s each.", wanted, described)
        self._wish: tuple[int, Collection[Slot]] = wanted, ()
        self._reservations: list[_Reservation] = []
        self._nodes: dict[str, dict[str, Any]] = {}
        self._closed = threading.Event()
        self._follower = threading.Thread(target=self._follow, name="ray", daemon=True)
        self._follower.start()

    def slots(self) -> list[Slot]:
        return [x.slot for x in self._reservations if x.slot is not None]

    def want(self, count: int | None, in_use: Collection[Slot]) -> None:
        self._wish = count or self._wish[0], in_use

    def listening_address(self, interface: str | None) -> str:
        """Nodes may be added at any time, so it is the one by which Ray knows this machine."""
        return (
            listening_address([], interface) if interface else self._ray.util.get_node_ip_address()
        )

    def is_remote(self, host: str) -> bool:
        return not is_local(self._nodes[host]["NodeManagerAddress"])

    def share_of_cores(self, host: str) -> float:
        totals = self._nodes[host]["Resources"]
        return max(amount / totals[name] for name, amount in self._resources.items())

    def connect(self, host: str) -> Connection:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        there = NodeAffinitySchedulingStrategy(self._nodes[host]["NodeID"], soft=False)
        options = {"scheduling_strategy": there, "runtime_env": _ALL_GPUS, "max_concurrency": 3}
        actor = self._ray.remote(num_cpus=0, **options)(_Relay).remote()
        return _RelayConnection(self._ray, actor)

    def close(self) -> None:
        self._closed.set()
        self._follower.join(5)
        self._ray.shutdown()

    def _follow(self) -> None:
        complaint = None
        while not self._closed.wait(0.2):
            try:
                self._resize()
                self._take_news()
            except Exception as error:  # The job goes on with the slots that it has.
                if complaint != (complaint := str(error).strip().rpartition("\n")[2]):
                    log.warning("Ray could not hold a slot: %s", complaint)

    def _resize(self) -> None:
        wanted, in_use = self._wish
        custom = {k: x for k, x in self._resources.items() if k not in ("CPU", "GPU")}
        options = {"num_cpus": self._resources.get("CPU", 0), "resources": custom}
        options |= {"num_gpus": self._resources.get("GPU", 0), "runtime_env": _ALL_GPUS}
        for _ in range(wanted - len(self._reservations)):
            actor = self._ray.remote(**options)(_Placeholder).remote()
            self._reservations = [*self._reservations, _Reservation(actor, actor.locate.remote())]
        idle = [x for x in self._reservations if x.slot not in in_use]
        idle.sort(key=lambda x: x.slot is not None)
        for reservation in idle[: len(self._reservations) - wanted]:
            self._give_up(reservation)

    def _take_news(self) -> None:
        calls = {x.pending: x for x in self._reservations}
        for call in self._ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
            reservation = calls[call]
            try:
                node, gpu = self._ray.get(call)
            except self._ray.exceptions.RayError:
                self._give_up(reservation)
                if reservation.slot is None:
                    raise
                continue
            host, taken = self._host_of(node), self.slots()
            free = next(x for x in itertools.count() if (host, x) not in taken)
            reservation.slot = host, free if gpu is None else gpu
            reservation.pending = reservation.actor.hold.remote()

    def _host_of(self, node_id: str) -> str:
        """With a number, since a machine that comes back is a new node."""
        for host, node in self._nodes.items():
            if node["NodeID"] == node_id:
                return host
        (node,) = (x for x in self._ray.nodes() if x["NodeID"] == node_id)
        host = f"{node['NodeManagerAddress']} (node {len(self._nodes) + 1})"
        self._nodes[host] = node
        return host

    def _give_up(self, reservation: _Reservation) -> None:
        self._reservations = [x for x in self._reservations if x is not reservation]
        self._ray.kill(reservation.actor)


class _RelayConnection:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor, self._errors = ray, actor, ""

    def write(self, data: bytes) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.get(self._actor.write.remote(data))

    def read(self) -> bytes:
        try:
            if not (output := self._ray.get(self._actor.read.remote())):
                self._errors = self._ray.get(self._actor.errors.remote())
        except self._ray.exceptions.RayError as error:
            output, self._errors = b"", f"Ray reports {type(error).__name__}"
        return output

    def errors(self) -> str:
        return self._errors

    def kill(self) -> None:
        self._ray.kill(self._actor)


def _read_resources(words: tuple[str, ...]) -> dict[str, float]:
    found = {}
    for word in " ".join(words).split():
        match = re.fullmatch(r"([^=]+)=(\d*\.?\d+)", word)
        if match is None or float(match[2]) == 0:
            raise UserError(f"--ray-resources has {word!r}. Write NAME=AMOUNT, as in GPU=1 CPU=8.")
        found[match[1].upper() if match[1] in ("cpu", "gpu") else match[1]] = float(match[2])
    if found.get("GPU", 1) != 1:
        raise UserError("a worker uses one GPU. Write GPU=1 in --ray-resources, or leave it out.")
    return found


def _connect_to_cluster() -> Any:
    if importlib.util.find_spec("ray") is None:
        raise UserError("--backend ray needs Ray. Install hvdclip with its `ray` extra.")
    # Or a relay's last call, after the shutdown, would connect again. Ray reads it on import.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    import ray

    del os.environ["RAY_ENABLE_AUTO_CONNECT"]
    try:
        ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError:
        raise UserError(
            "no Ray cluster answers. Start hvdclip on one of its nodes, or with `ray job submit`."
        ) from None
    return ray
