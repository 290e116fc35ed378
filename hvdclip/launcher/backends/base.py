"""What the pool needs of a way to start workers."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Protocol

BOOT = [sys.executable, "-E", str(Path(__file__).with_name("boot.py"))]


class Backend(Protocol):
    is_remote: bool
    """Its command is only a client here, and the worker must die when that does."""

    def serves(self, host: str) -> bool: ...

    def command(self, host: str) -> list[str]:
        """What to run here, so that `BOOT` runs on `host` with our standard streams."""

    def means_lost(self, exit_code: int) -> bool:
        """Whether the command's exit code says only that the worker is out of reach."""
