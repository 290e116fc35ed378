"""The device and the arithmetic that a worker computes in."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.cgroups import usable_cores
from hvdclip.config.model import ComputeConfig, TrainComputeConfig
from hvdclip.distributed.horovod.gpu_sharing import pose_as_own_host, sharing_transport
from hvdclip.elastic.environment import gpu_is_chosen, local_slot, local_workers
from hvdclip.errors import UserError
from hvdclip.losses.fused.choice import allows_tf32
from hvdclip.models.transfer import copy_stream

_AUTOCAST = {"amp": torch.float16, "amp_bf16": torch.bfloat16}


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str

    @classmethod
    def claim(cls, config: ComputeConfig | TrainComputeConfig) -> Compute:
        """Choose this worker's device, and its part of the machine's cores."""
        if "OMP_NUM_THREADS" not in os.environ and local_workers() > 1:
            torch.set_num_threads(max(1, usable_cores() // local_workers()))
        device = _claim_device(config.device)
        return cls(device, config.precision or default_precision(device))

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights and the features."""
        return torch.float64 if self.precision == "fp64" else torch.float32

    def place(self, network: nn.Module) -> None:
        network.to(self.device)  # Given a type, `to` would also cast complex buffers to it.
        if self.precision == "fp64":
            network.double()
        else:
            network.float()

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.precision)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def seed(self, seed: int) -> None:
        """Of torch's generators for the CPU and this device."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def pin(self, packed: dict[str, Tensor]) -> dict[str, Tensor]:
        """Call it in the background, so that `send` need not wait for the copy."""
        on_gpu = self.device.type == "cuda"
        return {name: x.pin_memory() for name, x in packed.items()} if on_gpu else packed

    def send(self, packed: dict[str, Tensor]) -> dict[str, Tensor]:
        return copy_stream(self.device).send(packed) if self.device.type == "cuda" else dict(packed)


def default_precision(device: torch.device) -> str:
    """For a new run. Older cards only emulate bfloat16, which is slower than float32."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "amp_bf16" if has_bf16 else "fp32"


@contextlib.contextmanager
def tf32_allowed() -> Iterator[None]:
    """In CUDA's matrix products, which the losses follow. The setting belongs to the process."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = allows_tf32(), True
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def _claim_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cpu", "cuda") or (index and not index.isdecimal()):
        raise UserError(f"--device is {name!r}, but needs auto, cpu, cuda or cuda:N.")
    gpus = 0 if kind == "cpu" else torch.cuda.device_count()
    if kind != "cuda" and gpus == 0:
        return torch.device("cpu")
    chosen = int(index) if index else 0 if gpu_is_chosen(gpus) else local_slot()
    if gpus and sharing_transport():
        chosen = chosen if index else chosen % gpus
        pose_as_own_host()
    if chosen >= gpus:
        raise UserError(
            f"this worker needs GPU {chosen}, but torch sees {gpus} here. "
            "Start at most one worker a GPU, or pass --device cpu."
        )
    torch.cuda.set_device(chosen)
    return torch.device("cuda", chosen)
