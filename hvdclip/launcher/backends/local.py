"""Runs all workers on the launcher's own machine."""

from __future__ import annotations

from collections.abc import Collection

from hvdclip.config.launcher import LaunchConfig
from hvdclip.distributed.network import listening_address
from hvdclip.errors import UserError
from hvdclip.launcher.backends.base import (
    BOOT,
    Backend,
    Connection,
    ProcessConnection,
    Slot,
    numbered,
)


class LocalBackend(Backend):
    is_fixed = True

    def __init__(self, config: LaunchConfig) -> None:
        if config.num_proc is None:
            raise UserError("give the number of workers with -np, or their hosts with -H.")
        self._count = config.max_np or config.num_proc

    def slots(self) -> list[Slot]:
        return numbered({"localhost": self._count})

    def want(self, count: int | None, in_use: Collection[Slot]) -> None:
        self._count = count or self._count

    def listening_address(self, interface: str | None) -> str:
        return listening_address([], interface)

    def is_remote(self, host: str) -> bool:
        return False

    def connect(self, host: str) -> Connection:
        return ProcessConnection(BOOT)
