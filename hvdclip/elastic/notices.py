"""What this worker has been told: by signals, by Horovod's driver or by the launcher."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from types import FrameType

from hvdclip.distributed.horovod.connections import GlooConnections, connections
from hvdclip.errors import Interrupted


@dataclass(eq=False)
class Notices:
    """Written by signal handlers and background threads, and acted on between two steps."""

    hosts_changed: bool = False
    peer_lost: bool = False
    leaving: bool = False
    """A signal asked this worker to go."""
    stopping: bool = False
    """The launcher asked the whole job to stop."""
    member: bool = False
    """It has been in a group, so it may hold state worth saving."""
    can_save: bool = False
    """A signal should wait for the next step boundary."""
    catches_signals: bool = False
    step: int = 0
    """The last commit's, by which the launcher tells bad luck from a crash loop."""
    updates: int = 0
    """The commits that followed an update, for a loop that does not move its cursor."""
    connections: GlooConnections = connections

    def on_hosts_updated(self, timestamp: int, update: int) -> None:
        """Horovod's listener interface. Its own queue forgets a host added during a reset."""
        self.hosts_changed = True

    def catch_signals(self) -> None:
        """From now on SIGTERM and Ctrl-C save first; a second Ctrl-C does not."""
        self.catches_signals = True
        signal.signal(signal.SIGTERM, self._on_signal)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.can_save or (self.leaving and number == signal.SIGINT):
            raise SystemExit(128 + number)  # No library's `except Exception` may swallow it.
        self.leaving = True


class Left(Interrupted):
    """This worker goes, and the job may go on without it."""


notices = Notices()
