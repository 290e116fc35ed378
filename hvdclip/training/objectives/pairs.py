"""The objective of any loss on the two towers' vectors. The loss says what it takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvdclip.config.loss import LossConfig
from hvdclip.data.batch import LoadedBatch
from hvdclip.data.dataset import Dataset
from hvdclip.data.digests import ContentDigest, content_digest
from hvdclip.data.modalities.registry import find_modality
from hvdclip.distributed.group import Group
from hvdclip.models.base import Collated, TwoTowerModel
from hvdclip.training.objectives.base import Batch, Encoded
from hvdclip.training.objectives.checks import check_data, check_loss, ids_taken
from hvdclip.training.objectives.feature_loss import FeatureLossObjective


class PairObjective(FeatureLossObjective):
    """Each sample's content (`a`) with its caption or positive (`b`), negatives and label."""

    def __init__(self, model: TwoTowerModel, config: LossConfig, dataset: Dataset) -> None:
        super().__init__(model, config)
        self._model = model
        check_loss(self.loss_name, self.loss, config, model)
        first, second = find_modality(model.a.modality).roles
        self.embeddings = {
            "a": f"{model.a.modality} tower's embedding of the {first}",
            "b": f"text tower's embedding of the {second}",
            "negatives": "text tower's embedding of a negative",
        }
        self._ids = [
            x for x in ids_taken(self.takes) if config.mask_duplicates or x in self.takes.required
        ]
        if "a_ids" in self._ids:
            self.side_transforms = {"a_ids": ContentDigest()}
        self._labelled = "labels" in self.takes and dataset.info.has_scores
        self._has_heads = "a_mlp" in self.takes.required or "b_mlp" in self.takes.required
        is_given = {x: x in self._ids for x in ("a_ids", "b_ids", "positive_ids")}
        is_given |= {"negative_ids": is_given["positive_ids"], "labels": self._labelled}
        is_given |= dict.fromkeys(("a_mlp", "b_mlp"), self._has_heads)
        # The trainer may hold these, without rows, for the loss of another source.
        self._withheld = {name for name in is_given if not is_given[name]}
        self.check(dataset, "--train-data")

    def check(self, dataset: Dataset, flag: str) -> None:
        takes = self.takes
        if self._labelled:
            takes = replace(takes, required=(*takes.required, "labels"))
        check_data(self.loss_name, takes, self._config, self._model, dataset, flag)

    def unmasked_sides(self) -> set[str]:
        """Those of `a` and `b` whose duplicates count as negatives, but need not."""
        if self._ids or not getattr(self.loss, "in_batch", True):
            return set()
        return {"a" if name == "a_ids" else "b" for name in ids_taken(self.takes)}

    def collate(self, rows: LoadedBatch) -> Batch:
        positives = [sample.texts[0] for sample in rows.samples]
        lists = [x.negatives if "negatives" in self.takes else () for x in rows.samples]
        negatives = [text for texts in lists for text in texts]
        extras: Collated = {
            "negative_counts": torch.tensor([len(texts) for texts in lists]),
            "sample_keys": torch.tensor(rows.ids),
        }
        if self._labelled:
            extras["labels"] = torch.tensor([x.score for x in rows.samples], dtype=torch.float64)
        if "a_ids" in self._ids:
            extras["a_ids"] = _content_ids(rows)
        if "b_ids" in self._ids:
            extras["b_ids"] = _digests(positives)
        if "positive_ids" in self._ids:
            extras |= {"positive_ids": _digests(positives), "negative_ids": _digests(negatives)}
        return {
            "a": self._model.a.collate(rows.inputs),
            "b": self._collate_texts(positives, negatives),
            "extras": {name: x for name, x in extras.items() if name in self.takes},
        }

    def _collate_texts(self, positives: list[str], negatives: list[str]) -> Collated:
        return self._model.b.collate(positives + negatives)

    def encode(self, batch: Batch) -> Encoded:
        a, texts = self._model.a.embed(batch["a"]), self._model.b.embed(batch["b"])
        return Encoded(self._features(a, texts, batch["extras"]))

    def _features(self, a: Tensor, texts: Tensor, extras: Collated) -> dict[str, Tensor]:
        features = {"a": a, "b": texts[: len(a)], **extras}
        if "negatives" in self.takes:
            features["negatives"] = texts[len(a) :]
        if self._has_heads:
            features |= self._model.head_features(a, features["b"])
        return features

    def global_term(self, inputs: dict[str, Tensor], group: Group) -> Tensor:
        inputs = {name: x for name, x in inputs.items() if name not in self._withheld}
        if "labels" in inputs:
            inputs = inputs | {"labels": inputs["labels"].detach().to(inputs["a"].dtype)}
        return super().global_term(inputs, group)


def _digests(inputs: Sequence[Any]) -> Tensor:
    contents = (x if isinstance(x, str) else x.tobytes() for x in inputs)
    return torch.tensor([content_digest(x) for x in contents], dtype=torch.int64)


def _content_ids(rows: LoadedBatch) -> Tensor:
    if "a_ids" in rows.side_inputs:
        return torch.tensor(rows.side_inputs["a_ids"], dtype=torch.int64)
    return _digests(rows.inputs)  # Validation does not augment, so equal files give equal inputs.
