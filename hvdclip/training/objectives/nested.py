"""The tensors in a batch of any structure."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Containers are copied, and keep their types."""
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, tuple | list):
        items = [map_tensors(change, x) for x in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, MutableMapping):
        mapping = copy.copy(tree)
        mapping.update({key: map_tensors(change, x) for key, x in tree.items()})
        return mapping
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = [x.name for x in dataclasses.fields(tree) if x.init]
        return dataclasses.replace(
            tree, **{x: map_tensors(change, getattr(tree, x)) for x in names}
        )
    return tree


def tensor_bytes(tree: Any) -> int:
    sizes: list[int] = []

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel() * tensor.element_size())
        return tensor

    map_tensors(note, tree)
    return sum(sizes)
