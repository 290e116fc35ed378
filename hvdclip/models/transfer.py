"""Copies batches to a GPU while it computes."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hvdclip.data.forks.segments import Pin

log = logging.getLogger(__name__)

_HOST_REGISTER_PORTABLE = 1


class CopyStream:
    """A stream of its own, on which a copy need not wait for the kernels that are queued."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        # A loader overwrites a batch's memory once its tensors are dropped, and torch guards only
        # the memory that it pinned itself.
        self._in_flight: deque[tuple[torch.cuda.Event, list[Tensor]]] = deque()

    def send(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The current stream waits for the copies, and the host for nothing."""
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        current = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            copies = {name: x.to(self._device, non_blocking=True) for name, x in tensors.items()}
        done = self._stream.record_event()
        self._in_flight.append((done, list(tensors.values())))
        current.wait_event(done)
        for copy in copies.values():
            copy.record_stream(current)  # Or the next copy could reuse memory that is still read.
        return copies


@functools.cache
def copy_stream(device: torch.device) -> CopyStream:
    return CopyStream(device)


def segment_pin(device: torch.device) -> Pin | None:
    """How a loader's shared memory is pinned for this device."""
    return functools.partial(_register, device) if device.type == "cuda" else None


def _register(device: torch.device, memory: np.ndarray) -> Callable[[], None]:
    runtime, address = torch.cuda.cudart(), memory.ctypes.data

    def unregister() -> None:
        with torch.cuda.device(device):
            runtime.cudaHostUnregister(address)

    with torch.cuda.device(device):  # Any other thread would start a context on the first GPU.
        code = int(runtime.cudaHostRegister(address, memory.nbytes, _HOST_REGISTER_PORTABLE))
    if code == 0:
        return unregister
    _warn_of_refusal(code)
    return lambda: None


@functools.cache
def _warn_of_refusal(code: int) -> None:
    log.warning(
        "CUDA refuses to pin the loaders' shared memory (error %d), so each batch is copied once "
        "more. The result is the same.",
        code,
    )
