"""Resizes the position embeddings of transformers' CLIPs, by open_clip's interpolation."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.models.sizes import require_a_patch


def set_image_size(network: Any, processor: Any, side: int) -> None:
    config = network.config.vision_config
    if side == config.image_size:
        return
    require_a_patch(side, config.patch_size)
    old, new = config.image_size // config.patch_size, side // config.patch_size
    weights = network.vision_model.embeddings.state_dict()
    table = weights["position_embedding.weight"]
    class_token, patches = table.split([len(table) - old * old, old * old])
    grid = patches.T.reshape(1, -1, old, old)
    grid = F.interpolate(grid, size=(new, new), mode="bicubic", antialias=True)
    weights["position_embedding.weight"] = torch.cat([class_token, grid[0].flatten(1).T])
    # A crop keeps its share of the image.
    for name in ("size", "crop_size"):
        if sizes := getattr(processor, name, None):
            scaled = {k: x and round(x * side / config.image_size) for k, x in dict(sizes).items()}
            setattr(processor, name, type(sizes)(**scaled))
    config.image_size = side
    _rebuild_embeddings(network.vision_model, config, weights)


def set_context_length(network: Any, tokenizer: Any, length: int) -> None:
    config = network.config.text_config
    tokenizer.model_max_length = length
    if length == config.max_position_embeddings:
        return
    weights = network.text_model.embeddings.state_dict()
    (name,) = (x for x in weights if x.startswith("position_embedding"))
    weights[name] = F.interpolate(weights[name].T[None], size=length, mode="linear")[0].T
    config.max_position_embeddings = length
    _rebuild_embeddings(network.text_model, config, weights)


def _rebuild_embeddings(tower: Any, config: Any, weights: dict[str, Tensor]) -> None:
    """Its constructor also makes the buffers that depend on the size."""
    tower.embeddings = type(tower.embeddings)(config).train(tower.embeddings.training)
    tower.embeddings.load_state_dict(weights)
