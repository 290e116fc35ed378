"""What the bits of a micro-batch's gradient depend on, besides the run's settings and data."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.utils.deterministic
from torch import nn

from hvdclip.elastic.environment import threads_are_chosen
from hvdclip.errors import UserError
from hvdclip.losses.fused.choice import allows_tf32
from hvdclip.runs.libraries import library_versions

# Horovod only moves integers, and each release of hvdclip continues the runs of the one before.
_FREE_TO_DIFFER = ("hvdclip", "horovod")
_NO_KERNEL = re.compile(r"(.+?) does not have a deterministic implementation")
_PROCESSOR = re.compile(r"^(?:model name|cpu family|model|CPU part)\s*: (.*)$", re.MULTILINE)
_ALIGNMENT = 64
_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


def settle_arithmetic(recorded: Mapping[str, Any]) -> None:
    """Before anything is computed. `recorded` is the run's, if it has begun.

    The usual number of threads follows the number of workers on a host, so it cannot hold here.
    """
    own = torch.get_num_threads()
    torch.set_num_threads(own if threads_are_chosen() else recorded.get("threads", 1))
    os.environ.setdefault(_WORKSPACE, ":4096:8")


def align_weights(network: nn.Module) -> None:
    """A matrix product may round by its address, which in a mapped file can be any."""
    for parameter in network.parameters():
        if parameter.data_ptr() % _ALIGNMENT:
            parameter.data = parameter.data.clone()


def describe_arithmetic(device: torch.device, **settings: bool) -> dict[str, Any]:
    """For `run.json`. `settings` are flags that change the rounding alone."""
    found: dict[str, Any] = {"device": _kind_of(device), "threads": torch.get_num_threads()}
    if device.type == "cuda":
        found |= {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
        found |= {"TF32": allows_tf32(), _WORKSPACE: os.environ[_WORKSPACE]}
    found |= {f"--{name.replace('_', '-')}": x for name, x in settings.items()}
    return found | {k: x for k, x in library_versions().items() if k not in _FREE_TO_DIFFER}


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Compiled code runs uncompiled, since its kernels follow the shapes that it has seen."""
    cudnn = torch.backends.cudnn
    memory: Any = torch.utils.deterministic
    before = torch.get_deterministic_debug_mode(), cudnn.benchmark, memory.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error")
    cudnn.benchmark = memory.fill_uninitialized_memory = False
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    except RuntimeError as error:
        if not (operation := _NO_KERNEL.match(str(error))):
            raise
        raise UserError(
            f"--bitwise needs deterministic kernels, and torch has none for {operation[1]} on this "
            "device. Replace that operation in the model or the loss, or leave out --bitwise."
        ) from None
    finally:
        torch.set_deterministic_debug_mode(before[0])
        cudnn.benchmark, memory.fill_uninitialized_memory = before[1:]


def _kind_of(device: torch.device) -> str:
    """Libraries choose their kernels by the model, and not only by its instructions."""
    if device.type == "cuda":
        units = torch.cuda.get_device_properties(device).multi_processor_count
        return f"{torch.cuda.get_device_name(device)} ({units} SMs)"
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    model = " ".join(reversed(_PROCESSOR.findall(first)))
    return f"{model} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
