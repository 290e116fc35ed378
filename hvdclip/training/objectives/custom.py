"""The objective of a user's own module: a loss on whatever its `forward` returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.config.loss import LossConfig
from hvdclip.data.batch import LoadedBatch
from hvdclip.data.custom.loader import CollatedBatch
from hvdclip.errors import UserError
from hvdclip.losses.foreign import OUR_NAMES
from hvdclip.models.base import unit_vectors
from hvdclip.models.compute import Compute
from hvdclip.models.custom import LOSS_PARAMETERS, CustomModel
from hvdclip.training.objectives.base import Batch, Encoded
from hvdclip.training.objectives.checks import ids_taken, require_ids
from hvdclip.training.objectives.feature_loss import FeatureLossObjective
from hvdclip.training.objectives.nested import map_tensors

_EMBEDDINGS = {"a": "first side's embedding", "b": "second side's embedding"}
_EMBEDDINGS |= {"negatives": "embedding of a negative"}
_RETURN = "Return two [rows, width] tensors, or a dict with them under a and b."


class CustomObjective(FeatureLossObjective):
    def __init__(self, model: CustomModel, config: LossConfig) -> None:
        super().__init__(model, config)
        self.model, self.embeddings = model, _EMBEDDINGS
        self.network = nn.ModuleDict({"model": model.network, "loss": model.own})
        if config.mask_duplicates:
            require_ids(self.loss_name, self.takes)

    def collate(self, rows: LoadedBatch) -> Batch:
        assert isinstance(rows, CollatedBatch)
        return {"inputs": rows.collated, "ids": torch.tensor(rows.ids)}

    def pin(self, batch: Batch, compute: Compute) -> Batch:
        return map_tensors(Tensor.pin_memory, batch) if compute.device.type == "cuda" else batch

    def to_device(self, batch: Batch, compute: Compute) -> Batch:
        return copy_to_device(batch, compute)

    def encode(self, batch: Batch) -> Encoded:
        outputs, ids = call_forward(self.model, batch), batch["ids"]
        features = {name: x for name, x in outputs.items() if name not in LOSS_PARAMETERS}
        self._check_features(features, len(ids))
        if "negatives" in features:
            features |= self._flat_negatives(features, len(ids))
        features |= {name: unit_vectors(x) for name, x in features.items() if name in _EMBEDDINGS}
        if "sample_keys" in self.takes:
            features.setdefault("sample_keys", ids)
        for name in self.takes.required:
            if name not in features and name not in LOSS_PARAMETERS:
                raise UserError(
                    f"the loss {self.loss_name} takes {name}, but {self.model.name}.forward gives "
                    f"only {', '.join(outputs)}. Return a dict that has it."
                )
        if self._config.mask_duplicates and not features.keys() & ids_taken(self.takes):
            raise UserError(
                f"--mask-duplicates cannot tell which of your samples are equal. Let "
                f"{self.model.name}.forward return a dict with {' or '.join(ids_taken(self.takes))}"
                ", which hold one integer for each row."
            )
        return Encoded(features)

    def _check_features(self, features: dict[str, Any], rows: int) -> None:
        forward = f"{self.model.name}.forward"
        check_pair(self.model, features, rows)
        for name, x in features.items():
            if name not in self.takes:
                raise UserError(
                    f"{forward} returned {name}, which the loss {self.loss_name} does not take. "
                    "Leave it out, or choose another loss."
                )
            if not isinstance(x, Tensor) or not x.ndim:
                raise UserError(
                    f"{forward} returned {describe(x)} as {name}, but the loss's inputs are joined "
                    "over micro-batches. Return a tensor with rows."
                )
            if name in ("a_ids", "b_ids") and (x.shape != (rows,) or x.is_floating_point()):
                raise UserError(
                    f"{forward} returned {describe(x)} as {name} for {rows} sample(s). Return one "
                    "integer for each."
                )

    def _flat_negatives(self, features: dict[str, Tensor], rows: int) -> dict[str, Tensor]:
        negatives = features["negatives"].flatten(0, -2)
        if "negative_counts" in features or "negative_counts" not in self.takes:
            return {"negatives": negatives} if "negative_counts" in features else {}
        if len(negatives) % rows:
            raise UserError(
                f"{self.model.name}.forward returned {len(negatives)} negatives for {rows} "
                "samples. Return negative_counts too, with the number that each sample has."
            )
        counts = torch.full([rows], len(negatives) // rows, device=negatives.device)
        return {"negatives": negatives, "negative_counts": counts}


def copy_to_device(batch: Batch, compute: Compute) -> Batch:
    """A copy, since a micro-batch is encoded twice, and `forward` may change its inputs."""

    def send(tensor: Tensor) -> Tensor:
        dtype = compute.dtype if tensor.is_floating_point() else tensor.dtype
        sent = tensor.detach()
        if sent.is_cpu and sent.layout == torch.strided:
            sent = compute.send({"": sent})[""]
        return sent.to(compute.device, dtype, copy=tensor.device == compute.device)

    return map_tensors(send, batch)


def call_forward(model: CustomModel, batch: Batch) -> dict[str, Any]:
    """Its outputs under the names of the loss's inputs."""
    inputs, forward = batch["inputs"], model.forward
    if isinstance(inputs, Mapping):
        output = forward(**inputs)
    else:
        output = forward(*inputs) if isinstance(inputs, tuple | list) else forward(inputs)
    if isinstance(output, tuple | list) and 2 <= len(output) <= 4:  # open_clip's has 3 or 4.
        output = dict(zip(("a", "b", "logit_scale", "logit_bias"), output, strict=False))
    if not isinstance(output, Mapping):
        raise UserError(f"{model.name}.forward returned {describe(output)}. {_RETURN}")
    return {OUR_NAMES.get(name) or name: x for name, x in output.items() if x is not None}


def check_pair(model: CustomModel, outputs: dict[str, Any], rows: int) -> None:
    pair = [x for x in map(outputs.get, "ab") if isinstance(x, Tensor) and x.is_floating_point()]
    if len(pair) < 2 or any(x.shape != (rows, *pair[0].shape[-1:]) for x in pair):
        raise UserError(
            f"{model.name}.forward returned {describe(outputs)} for {rows} sample(s). {_RETURN} "
            "Both need a row for each sample, and the same width."
        )


def describe(tree: Any) -> str:
    """Types and shapes, for a message."""
    if isinstance(tree, Tensor):
        return f"a {str(tree.dtype).removeprefix('torch.')} tensor of {list(tree.shape)}"
    if isinstance(tree, Mapping):
        return "{" + ", ".join(f"{name}: {describe(x)}" for name, x in tree.items()) + "}"
    if isinstance(tree, tuple | list) and len(tree) <= 8:
        return "(" + ", ".join(map(describe, tree)) + ")"
    return "None" if tree is None else f"a {type(tree).__name__}"
