"""Finds the job that this process is running in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch.distributed as dist

from hvdclip.distributed.group import Group, SingleProcess
from hvdclip.distributed.horovod.loading import horovod_is_running
from hvdclip.distributed.torch_group import TorchGroup
from hvdclip.errors import UserError

_ALONE = ContextVar("alone", default=False)


def current_group(*, sums_gradients: bool = False, confirms: bool = False) -> Group:
    """The running Horovod or torch.distributed job, or else this process alone."""
    group: Group = SingleProcess()
    if horovod_is_running():
        from hvdclip.distributed.horovod.group import HorovodGroup

        group = HorovodGroup(confirms=confirms)
    if group.size == 1:
        group = TorchGroup() if dist.is_available() and dist.is_initialized() else SingleProcess()
    group.sums_gradients = sums_gradients
    return group


def resolve_group(group: Group | dist.ProcessGroup | None) -> Group:
    """What a public `group=` argument means. Call it at each use: a reset changes the answer."""
    if group is None:
        return SingleProcess() if _ALONE.get() else current_group()
    if isinstance(group, Group):
        return group
    if isinstance(group, dist.ProcessGroup):
        return TorchGroup(group)
    raise UserError(
        f"group is a {type(group).__name__}. Pass None for the running job, a torch.distributed "
        "process group, or hvdclip.single_process_group()."
    )


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within it, `group=None` means this process: for code that already holds the whole batch."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def single_process_group() -> Group:
    """The `group=` of a loss or metric that only this worker calls, such as rank 0's validation."""
    return SingleProcess()
