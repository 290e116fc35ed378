"""How much memory a device has to spare, and how to tell that it has run out."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch

from hvdclip.cgroups import available_memory
from hvdclip.elastic.environment import local_workers

# Only torch's allocator for GPUs has an exception of its own.
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|CUDA error: out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED"
)
_PROCESS = Path("/proc/self")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


class OutOfMemoryGuard:
    """Swallows the error of a block that runs out of memory. Its traceback holds the block's
    tensors, so they are free only after the block."""

    ran_out = False

    def __enter__(self) -> OutOfMemoryGuard:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        self.ran_out = error is not None and is_out_of_memory(error)
        return self.ran_out


def release_memory() -> None:
    """Gives back what is unused, so that it can be measured and other libraries can have it."""
    gc.collect()  # A traceback that has gone round a cycle still holds tensors.
    ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()  # NCCL allocates anew in each group.


def spare_bytes(device: torch.device) -> int:
    """What this worker may still take. A host kills a process that takes too much, instead of
    raising an error, so the margin there is wide."""
    if device.type == "cpu":
        return available_memory() // (2 * local_workers())
    release_memory()
    return int(0.9 * torch.cuda.mem_get_info(device)[0])


def peak_meter(device: torch.device) -> Callable[[], int]:
    """A function that gives the most bytes that have been in use, above those in use now."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - allocated
    with contextlib.suppress(OSError):  # An earlier peak that stays only errs on the safe side.
        (_PROCESS / "clear_refs").write_text("5")
    resident = _status_bytes("VmRSS")
    return lambda: _status_bytes("VmHWM") - resident


def _status_bytes(name: str) -> int:
    return 1024 * int((_PROCESS / "status").read_text().partition(f"{name}:")[2].split()[0])
