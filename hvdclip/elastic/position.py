"""How far this worker has come in its program: which call it is in, and at which step."""

from __future__ import annotations

from dataclasses import dataclass

_STEPS_IN_A_CALL = 1 << 64


@dataclass
class Position:
    call: int = 0
    """How many calls have ended. A lone process does not count them."""
    step: int = 0
    """That of this call's last commit."""
    updates: int = 0
    """The commits that followed an update, for a loop that does not move its cursor."""
    stopped_at: int | None = None
    """The progress at which this worker left the last call, if the others may still be in it."""

    @property
    def start_of_call(self) -> int:
        return self.call * _STEPS_IN_A_CALL

    @property
    def end_of_call(self) -> int:
        return self.start_of_call + _STEPS_IN_A_CALL

    @property
    def progress(self) -> int:
        """It rises through all calls. By it the launcher tells bad luck from a crash loop."""
        return self.start_of_call + self.step if self.stopped_at is None else self.stopped_at


position = Position()
