"""Every use of Horovod's private names, each with its reason. The version is pinned.

`tests/elastic/test_internals.py` names the test that fails without each. Nothing here imports
Horovod until it is called.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType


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
