"""The integers, one for each row, that a loss takes beside the features."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

Integers = Tensor | Sequence[int]


def on_device(device: torch.device, numbers: Integers) -> Tensor:
    # A copy to a GPU need not wait for it; a copy from one must.
    return torch.as_tensor(numbers).to(device, torch.int64, non_blocking=device.type != "cpu")


def length_mistake(**arguments: tuple[Integers | None, int]) -> str | None:
    """For each argument with the number of its rows."""
    for name, (numbers, rows) in arguments.items():
        if numbers is not None and len(numbers) != rows:
            return f"{name} holds {len(numbers)} numbers for {rows} rows. Pass one a row."
    return None
