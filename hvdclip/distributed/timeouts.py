"""How long a worker waits for the others before it calls the wait an error."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from hvdclip.clock import seconds_from
from hvdclip.errors import JobStop
from hvdclip.outages import storage_timeout

_VARIABLE = "HVDCLIP_COLLECTIVE_TIMEOUT"
_FACTOR = ContextVar("timeout_factor", default=1.0)
SLOW_WORK_FACTOR = 24


class Stalled(JobStop, RuntimeError):
    """Some worker is alive but never joined a collective."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"waited {collective_timeout():g} s in {name!r} for workers that never came. Every "
            "worker must make this call. For a loss that only some workers call, pass "
            f"group=hvdclip.single_process_group(). If they are only slow, raise {_VARIABLE}."
        )


def collective_timeout() -> float:
    # Another worker may be waiting for its storage, and must be the first to give up.
    return seconds_from(_VARIABLE, max(600, 3 * storage_timeout())) * _FACTOR.get()


@contextlib.contextmanager
def longer(factor: float) -> Iterator[None]:
    """Within it, wait `factor` times as long: another worker is known to have slow work."""
    token = _FACTOR.set(factor)
    try:
        yield
    finally:
        _FACTOR.reset(token)
