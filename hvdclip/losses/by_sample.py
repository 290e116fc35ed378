"""Each sample's own loss, which the losses report only while somebody asks for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from torch import Tensor

_REPORTS: ContextVar[list[Tensor] | None] = ContextVar("sample_losses", default=None)


@contextlib.contextmanager
def collecting_sample_losses() -> Iterator[list[Tensor]]:
    """One [n] for each loss that is called within the block, such as one for each width."""
    reports: list[Tensor] = []
    token = _REPORTS.set(reports)
    try:
        yield reports
    finally:
        _REPORTS.reset(token)


def report_sample_losses(find: Callable[[], Tensor]) -> Tensor | None:
    """Returns the report, which the loss may still fill in, or None if nobody asks."""
    if (reports := _REPORTS.get()) is None:
        return None
    reports.append(find().detach())
    return reports[-1]
