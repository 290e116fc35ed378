"""Starts workers on the launcher's own machine."""

from __future__ import annotations

import functools

from hvdclip.launcher.backends.base import BOOT
from hvdclip.launcher.network import is_local


class LocalBackend:
    is_remote = False

    def __init__(self) -> None:
        self._is_local = functools.cache(is_local)  # It may ask a name server.

    def serves(self, host: str) -> bool:
        return self._is_local(host)

    def command(self, host: str) -> list[str]:
        return BOOT

    def means_lost(self, exit_code: int) -> bool:
        return False
