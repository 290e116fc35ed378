"""Every use of Horovod's private names, each with its reason. The version is pinned.

`tests/elastic/test_internals.py` fails without any of them. Nothing here imports Horovod until it
is called. Each `optimizer` is a `DistributedOptimizer`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def exit_handler(hvd: ModuleType) -> Callable[[], None]:
    """What each `hvd.init()` registers with `atexit`. After a failure it could wait for ever."""
    return hvd.mpi_ops._basics.shutdown


def current_start() -> object:
    """An object that each `hvd.init()` replaces. Nothing public shows that a program restarted."""
    return getattr(sys.modules.get("horovod.torch.mpi_ops"), "_handle_map", None)


@contextlib.contextmanager
def servers_listening_on(address: str) -> Iterator[None]:
    """Horovod's notification server would listen on all interfaces, and has no setting for it."""
    from horovod.runner.common.util import network

    find_port = network.find_port
    network.find_port = lambda serve: (serve((address, 0)), None)
    try:
        yield
    finally:
        network.find_port = find_port


def hooked_parameters(optimizer: Any) -> set[Tensor]:
    """Those that needed a gradient when it was built, and that it therefore sends."""
    return optimizer._requires_update


@contextlib.contextmanager
def sending_only(optimizer: Any, parameters: set[Tensor]) -> Iterator[None]:
    """Its `synchronize` would send zeros for a parameter that no worker's samples reached."""
    hooked = optimizer._requires_update
    optimizer._requires_update = hooked & parameters
    try:
        yield
    finally:
        optimizer._requires_update = hooked


def sends_in_groups(optimizer: Any) -> bool:
    """With `groups=`, several gradients share a message, so none can be sent by itself."""
    return optimizer._groups is not None


def send_unsent(optimizer: Any, parameters: Iterable[Tensor]) -> None:
    """Its `synchronize` does this too, but then spins without a timeout until the sums come."""
    for parameter in parameters:
        if optimizer._handles.get(parameter, [None])[0] is None:
            optimizer._handles[parameter] = optimizer._allreduce_grad_async(parameter)


def handles_in_flight(optimizer: Any) -> list[int]:
    """To wait for with a timeout. A sparse gradient has a function instead, which is left out."""
    return [handle for handle, _ in optimizer._handles.values() if not callable(handle)]


def forget_step(optimizer: Any) -> None:
    """A failed step's handles would break the next, and its flag would bring a false warning."""
    optimizer._handles.clear()
    optimizer._synchronized = False


def release_hooks(optimizer: Any) -> None:
    """It keeps no handle for removing its hooks. They end with the graph nodes that it holds."""
    optimizer._grad_accs.clear()


class LauncherControlled:
    """Mixed into `ElasticDriver`, whose public `start` would start and blacklist workers itself."""

    def assign_ranks(self: Any, list_hosts: Callable[[], None]) -> None:
        with self._wait_hosts_cond:
            list_hosts()
            self._host_manager.update_available_hosts()
            # Workers that are all new load a checkpoint, which the driver would refuse.
            self._host_assignments: dict[str, Any] = {}
            self._update_host_assignments(self._host_manager.current_hosts)

    def stop_discovery(self: Any) -> None:
        """The public `stop` needs Horovod's own server, which listens on all interfaces."""
        self._shutdown.set()

    def _notify_workers_host_changes(self, *_: Any) -> None:
        """Heartbeats carry the news, so workers need no server of their own."""


class StoreHooks:
    """Mixed into `RendezvousHandler`, which has only private places to answer a key oneself."""

    def on_get(self, scope: str, key: str) -> bytes | None:
        stock: Any = super()
        return stock._get_value(scope, key)

    def on_put(self, scope: str, key: str, value: bytes) -> None:
        stock: Any = super()
        stock._put_value(scope, key, value)

    def _get_value(self, scope: str, key: str) -> bytes | None:
        return self.on_get(scope, key)

    def _put_value(self, scope: str, key: str, value: bytes) -> None:
        self.on_put(scope, key, value)
