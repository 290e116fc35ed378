"""LoRA: PEFT's low-rank adapters on a network whose own weights are frozen.

PEFT would replace each layer by a wrapper. But attention layers read `in_proj_weight`, and often
`out_proj.weight`, without calling anything, and would skip a wrapper in silence. So every layer
stays where it is. Reading its weight gives W + BA, and calling an `nn.Linear` runs PEFT's forward
pass, which never makes that sum.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hvdclip.errors import UserError

_ADAPTER = "default"
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Adapters:
    def __init__(
        self,
        network: nn.Module,
        *,
        rank: int,
        alpha: float,
        seed: int,
        trained_fully: Collection[Tensor],
    ) -> None:
        """Adapts the matrices that `network` would train, and freezes all but `trained_fully`."""
        self._network, self._keys = network, list(network.state_dict())
        self._layers = list(_adaptable(network, set(trained_fully)))
        if not self._layers:
            raise UserError(
                "--lora-rank finds no linear layer or convolution to adapt. Lock fewer layers, "
                "or leave it out."
            )
        weights = [getattr(module, name) for module, name in self._layers]
        self._orders = {x: list(dict(x.named_parameters(recurse=False))) for x, _ in self._layers}
        self._frozen = [
            x for x in set(network.parameters()) - set(trained_fully) if x.requires_grad
        ]
        for parameter in self._frozen:
            parameter.requires_grad_(False)
        self.weight_of: dict[Tensor, Tensor] = {}
        """The frozen weight to which each parameter of an adapter belongs."""
        self._redirected = {module for module, _ in self._layers if _is_plain_linear(module)}
        self._adapters = adapters = _peft_layers(weights, rank, alpha, seed)
        for (module, name), weight, adapter in zip(self._layers, weights, adapters, strict=True):
            adapter.base_layer = _FrozenLinear(module)
            # Under autocast, each input would be copied to float32 and straight back.
            adapter.cast_input_dtype_enabled = False
            parametrize.register_parametrization(module, name, _Sum(adapter), unsafe=True)
            if module in self._redirected:
                module.forward = adapter.forward
            self.weight_of |= dict.fromkeys(adapter.parameters(), weight)

    def frozen_keys(self) -> set[str]:
        """Of the network's `state_dict`."""
        state = self._network.state_dict(keep_vars=True)
        return {k for k, x in state.items() if isinstance(x, nn.Parameter) and not x.requires_grad}

    @torch.no_grad()
    def merged(self) -> dict[str, Tensor]:
        """The `state_dict` of the network without adapters that computes the same."""
        state = self._network.state_dict()

        def added_up(key: str) -> Tensor:
            owner, _, name = key.rpartition(".")
            return getattr(self._network.get_submodule(owner), name).cpu()

        return {key: state[key] if key in state else added_up(key) for key in self._keys}

    def unmerged(self) -> dict[str, Tensor]:
        """What is trained, and the frozen weights that `merged` does not keep."""
        kept = self.frozen_keys() & set(self._keys)
        return {k: x for k, x in self._network.state_dict().items() if k not in kept}

    def load_frozen(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From `merged() | unmerged()`, since a weight less its adapter would differ by rounding.

        Returns what it has replaced. What does not fit is left for the run's refusal to report.
        """
        state, replaced = self._network.state_dict(), {}
        for key in self.frozen_keys() & stored.keys():
            own, new = state[key], stored[key].to(state[key])
            if new.shape == own.shape and not torch.equal(new, own):
                replaced[key] = own.to("cpu", copy=True)
                own.copy_(new)
        return replaced

    def add_nothing(self) -> bool:
        """As at the start."""
        return not any(x.lora_B[_ADAPTER].weight.any() for x in self._adapters)

    def merge_and_remove(self) -> None:
        """Leaves the network as it was found, but for what it has learned."""
        for module, name in self._layers:
            parametrize.remove_parametrizations(module, name)
        for module, names in self._orders.items():  # torch has put each weight last.
            for name in names:
                parameter = getattr(module, name)
                delattr(module, name)
                module.register_parameter(name, parameter)
        for module in self._redirected:
            del module.forward
        for parameter in self._frozen:
            parameter.requires_grad_(True)


def _adaptable(network: nn.Module, left_out: set[Tensor]) -> Iterator[tuple[nn.Module, str]]:
    """Not a weight that two layers share, which could not hold both their adapters merged."""
    uses = Counter(x for module in network.modules() for x in module.parameters(recurse=False))
    saved = set(network.state_dict(keep_vars=True).values())
    for module in network.modules():
        is_layer = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's.
        is_layer = is_layer or (isinstance(module, _CONVOLUTIONS) and module.groups == 1)
        for name, x in module.named_parameters(recurse=False):
            is_matrix = name == "weight" if is_layer else name.endswith("_proj_weight")
            if is_matrix and x.requires_grad and uses[x] == 1 and x in saved and x not in left_out:
                yield module, name


def _peft_layers(weights: Sequence[Tensor], rank: int, alpha: float, seed: int) -> list[Any]:
    """One for each weight, which is read as a matrix."""
    import peft

    stand_ins = nn.ModuleDict()
    for number, weight in enumerate(weights):
        layer = nn.Linear(weight[0].numel(), len(weight), bias=False, device="meta")
        layer.weight = nn.Parameter(weight.detach().flatten(1), requires_grad=False)
        stand_ins[f"layer{number}"] = layer
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=r"layer\d+")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, stand_ins, _ADAPTER)
    return list(stand_ins.values())


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and "forward" not in vars(module)


class _Sum(nn.Module):
    def __init__(self, adapter: Any) -> None:
        super().__init__()
        self.adapter = adapter

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.adapter.get_delta_weight(_ADAPTER).reshape(weight.shape)


class _FrozenLinear(nn.Module):
    """A linear layer without its adapter. It is a part of that layer, so it hides it in a tuple."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._layer: tuple[Any] = (layer,)

    def forward(self, rows: Tensor) -> Tensor:
        (layer,) = self._layer
        return nn.functional.linear(rows, layer.parametrizations.weight.original, layer.bias)
