"""Copies and sends any Python value with its type intact, such as a defaultdict or a Namespace."""

from __future__ import annotations

import copy
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SCALARS = frozenset([type(None), bool, int, float, str])
_PICKLED, _ORDERED = "hvdclip.pickled", "hvdclip.ordered"


def independent_copy(tree: Any) -> Any:
    """Tensors stay on their devices.

    Each commit calls it, and on 100 small buffers it takes a tenth of `copy.deepcopy`'s 5 ms.
    """
    kind = type(tree)
    if kind in _SCALARS:
        return tree
    if isinstance(tree, Tensor):
        return tree.detach().clone()
    if kind in (list, tuple):
        return kind(map(independent_copy, tree))
    if kind in (dict, OrderedDict):
        return kind((key, independent_copy(x)) for key, x in tree.items())
    return copy.deepcopy(tree)


def pickle_objects(tree: Any) -> Any:
    """What `trees` takes. Tensors and arrays of numbers stay outside any pickle, and uncopied."""
    kind = type(tree)
    if kind in _SCALARS or isinstance(tree, Tensor) or _is_numeric_array(tree):
        return tree
    if kind in (list, tuple):
        return kind(map(pickle_objects, tree))
    if kind in (dict, OrderedDict) and all(type(key) in _SCALARS for key in tree):
        mapping = _map_values(pickle_objects, tree)
        return mapping if kind is dict else {_ORDERED: mapping}
    import cloudpickle  # Horovod's own choice, which also takes functions.

    return {_PICKLED: torch.frombuffer(bytearray(cloudpickle.dumps(tree)), dtype=torch.uint8)}


def unpickle_objects(tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(map(unpickle_objects, tree))
    if not isinstance(tree, dict):
        return tree
    if _PICKLED in tree:
        return pickle.loads(tree[_PICKLED].numpy().tobytes())
    if _ORDERED in tree:
        return OrderedDict(unpickle_objects(tree[_ORDERED]))
    return _map_values(unpickle_objects, tree)


def _map_values(change: Callable[[Any], Any], mapping: dict[Any, Any]) -> dict[Any, Any]:
    return {key: change(value) for key, value in mapping.items()}


def _is_numeric_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative
