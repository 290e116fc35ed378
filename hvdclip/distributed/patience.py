"""How long a worker waits for the others before it calls the wait an error."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from hvdclip.errors import JobStop, UserError

_VARIABLE = "HVDCLIP_COLLECTIVE_TIMEOUT"
_FACTOR = ContextVar("patience", default=1.0)


class Stalled(JobStop, RuntimeError):
    """Some worker is alive but never joined a collective."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"waited {collective_timeout():g} s in {name!r} for workers that never came. Every "
            "worker must make this call. For a loss that only some workers call, pass "
            f"group=hvdclip.single_process_group(). If they are only slow, raise {_VARIABLE}."
        )


def collective_timeout() -> float:
    return seconds_from(_VARIABLE, 600) * _FACTOR.get()


def seconds_from(variable: str, default: float) -> float:
    text = os.environ.get(variable, default)
    try:
        return float(text)
    except ValueError:
        raise UserError(f"{variable} is {text!r}, but needs a number of seconds.") from None


@contextlib.contextmanager
def longer(factor: float) -> Iterator[None]:
    """Within it, wait `factor` times as long: another worker is known to have slow work."""
    token = _FACTOR.set(factor)
    try:
        yield
    finally:
        _FACTOR.reset(token)
