"""The exponential moving average (EMA) of the trained weights, as a part of the elastic state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from hvdclip.training.optimizer import trained_parameters


class WeightAverage(nn.Module):
    """It is a module, so that a commit copies none of it and a sync compares it like weights."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        super().__init__()
        trained = trained_parameters(network)
        self._decay, self._names, self._weights = decay, list(trained), list(trained.values())
        self._values = [
            nn.Parameter(x.detach().clone(), requires_grad=False) for x in self._weights
        ]
        for number, value in enumerate(self._values):
            self.register_parameter(str(number), value)
        self._is_applied = False

    @torch.no_grad()
    def update(self) -> None:
        """Between the optimiser's step and the commit, like the weights' own change."""
        torch.optim.swa_utils.get_ema_multi_avg_fn(self._decay)(self._values, self._weights, None)

    @torch.no_grad()
    def restart(self) -> None:
        for value, weight in zip(self._values, self._weights, strict=True):
            value.copy_(weight)

    @contextlib.contextmanager
    def applied(self, wanted: bool = True) -> Iterator[None]:
        """Within the block the network holds the average, or its own weights. Nothing is copied."""
        before = self._is_applied
        self._apply_or_not(wanted)
        try:
            yield
        finally:
            self._apply_or_not(before)

    def not_in(self, model_file: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the averaged model's file does not keep, which is the average of LoRA's adapters."""
        pairs = zip(self._names, self._values, strict=True)
        return {name: x.detach() for name, x in pairs if name not in model_file}

    def state_from(self, by_name: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {str(number): by_name[name] for number, name in enumerate(self._names)}

    def _apply_or_not(self, wanted: bool) -> None:
        if wanted != self._is_applied:
            for value, weight in zip(self._values, self._weights, strict=True):
                value.data, weight.data = weight.data, value.data
            self._is_applied = wanted
