"""Horovod's base state and exceptions, or stand-ins where it is not installed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

try:
    from horovod.common.elastic import State
    from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
except ImportError:

    class State:  # type: ignore[no-redef]
        """One process has no resets to hear of."""

        def __init__(self, **collectives: Any) -> None: ...

        def register_reset_callbacks(self, callbacks: Iterable[Callable[[], None]]) -> None: ...

    class HorovodInternalError(RuntimeError):  # type: ignore[no-redef]
        pass

    class HostsUpdatedInterrupt(RuntimeError):  # type: ignore[no-redef]
        pass


__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt", "State"]
