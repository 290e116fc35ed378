"""Switches a network to eval mode and back, without disturbing parts that its owner froze."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def modes_restored(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    try:
        yield
    finally:
        if any(module.training != mode for module, mode in modes.items()):
            network.train(modes[network])  # A module's own `train` may do more than set a flag.
            for module, mode in modes.items():
                module.training = mode


@contextlib.contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    with modes_restored(network):
        network.eval()
        yield


def enter_training(network: nn.Module) -> list[str]:
    """Parts that are in eval mode within a training network stay so. Returns the outermost."""
    parts = dict(network.named_modules()) if network.training else {}
    kept = [name for name, module in parts.items() if not module.training]
    network.train()
    for name in kept:
        parts[name].training = False
    return [name for name in kept if parts[name.rpartition(".")[0]].training]
