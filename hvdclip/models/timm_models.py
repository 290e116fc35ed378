"""Creates a timm model without its classifier, for a new pair or as a single tower."""

from __future__ import annotations

from typing import Any

import timm

from hvdclip.errors import unknown_name
from hvdclip.models.loading import explaining, hub_json


def has_weights(name: str) -> bool:
    """A bare architecture has none. A tag, `hf-hub:` or `local-dir:` says which."""
    return ":" in name or "." in name


def create_trunk(name: str, *, with_weights: bool = True) -> tuple[Any, dict[str, Any]]:
    """The network, and the arguments with which its architecture is built."""
    place = name.partition(":")[2]
    if not place and not timm.is_model(name):
        raise unknown_name("timm model", name, timm.list_models())
    with explaining(f"cannot build timm's {name}"):
        pretrained = with_weights and has_weights(name)
        trunk = timm.create_model(name, pretrained=pretrained, num_classes=0)
    arguments = hub_json(place, "config.json").get("model_args") if place else None
    return trunk, {k: x for k, x in (arguments or {}).items() if k != "num_classes"}


def data_config(trunk: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    data = timm.data.resolve_model_data_config(trunk)
    if size := arguments.get("img_size"):
        sides = (size, size) if isinstance(size, int) else size
        data["input_size"] = (data["input_size"][0], *sides)
    return data
