"""Nested state as a JSON skeleton plus a list of tensors, so that nothing is ever pickled."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def flatten(tree: Any) -> tuple[Any, list[Tensor]]:
    """Takes dicts, lists, tuples, sets, tensors, numeric arrays and scalars. Copies no tensor."""
    tensors: list[Tensor] = []

    def visit(node: Any) -> Any:
        if isinstance(node, np.generic):
            return node.item()
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, Tensor):
            tensors.append(node.detach())
            return {"tensor": len(tensors) - 1}
        if isinstance(node, np.ndarray):
            tensors.append(torch.from_numpy(np.require(node, requirements=["C", "W"])))
            return {"array": len(tensors) - 1}
        if isinstance(node, Mapping):
            kind = "counter" if isinstance(node, Counter) else "dict"
            return {kind: [[visit(key), visit(value)] for key, value in node.items()]}
        for kind, container in _SEQUENCES.items():
            if isinstance(node, container):
                return {kind: [visit(item) for item in node]}
        raise TypeError(
            f"a {type(node).__name__} cannot be shared or saved. Use tensors, arrays, numbers, "
            "strings and containers of them, or an object whose state_dict() holds only those."
        )

    return visit(tree), tensors


def unflatten(skeleton: Any, tensors: Sequence[Tensor]) -> Any:
    if not isinstance(skeleton, dict):
        return skeleton
    ((kind, content),) = skeleton.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "array":
        return tensors[content].cpu().numpy()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](unflatten(item, tensors) for item in content)
    mapping = {unflatten(key, tensors): unflatten(value, tensors) for key, value in content}
    return Counter(mapping) if kind == "counter" else mapping


def copy_to_cpu(tree: Any) -> Any:
    """A copy that shares no memory with `tree`."""
    skeleton, tensors = flatten(tree)
    return unflatten(skeleton, [tensor.to("cpu", copy=True) for tensor in tensors])


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 view, or a copy if the tensor is not contiguous."""
    if tensor.numel() == 0:
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return (
        tensor.detach().contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    )


def describe(tensor: Tensor) -> tuple[str, list[int]]:
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape)


def allocate(description: Sequence[Any]) -> Tensor:
    dtype, shape = description
    return torch.empty(shape, dtype=getattr(torch, dtype))


def pack(tree: Any) -> Tensor:
    """One uint8 tensor on the CPU: the header's length, the header, then each tensor's bytes."""
    skeleton, tensors = flatten(tree)
    header = json.dumps([skeleton, [describe(tensor) for tensor in tensors]]).encode()
    head = torch.frombuffer(
        bytearray(len(header).to_bytes(8, "little") + header), dtype=torch.uint8
    )
    return torch.cat([head, *(as_bytes(tensor).cpu() for tensor in tensors)])


def unpack_all(packed: Tensor) -> list[Any]:
    """The trees of one or more `pack` results laid end to end."""
    trees, at = [], 0
    while at < len(packed):
        length = int.from_bytes(packed[at : at + 8].numpy().tobytes(), "little")
        skeleton, descriptions = json.loads(packed[at + 8 : at + 8 + length].numpy().tobytes())
        at += 8 + length
        tensors = [allocate(description) for description in descriptions]
        for tensor in tensors:
            as_bytes(tensor).copy_(packed[at : at + tensor.nbytes])
            at += tensor.nbytes
        trees.append(unflatten(skeleton, tensors))
    return trees
