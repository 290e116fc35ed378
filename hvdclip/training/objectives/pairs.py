"""The objective of any loss on the two towers' vectors. The loss says what it takes."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hvdclip.config.loss import LossConfig
from hvdclip.data.batch import LoadedBatch
from hvdclip.data.dataset import Dataset
from hvdclip.data.modalities.registry import find_modality
from hvdclip.distributed.group import Group
from hvdclip.errors import UserError
from hvdclip.losses.registry import configured_loss
from hvdclip.models.base import Collated, TwoTowerModel
from hvdclip.training.objectives.base import Batch, Encoded, Objective
from hvdclip.training.objectives.checks import check_data, check_loss


class PairObjective(Objective):
    """Each sample's content (`a`) with its caption or positive (`b`), negatives and label."""

    def __init__(self, model: TwoTowerModel, config: LossConfig, source: Dataset) -> None:
        self.network, self._model, self._config = model.network, model, config
        self._name = config.name(model.default_loss)
        self.loss = configured_loss(config, model.default_loss).to(next(self.network.parameters()))
        self.takes = self.loss.takes
        check_loss(self._name, self.loss, config, model)
        first, second = find_modality(model.a.modality).roles
        self.embeddings = {
            "a": f"{model.a.modality} tower's embedding of the {first}",
            "b": f"text tower's embedding of the {second}",
            "negatives": "text tower's embedding of a negative",
        }
        self._labelled = "labels" in self.takes and source.info.has_scores
        self.check(source, "--train-data")

    def check(self, source: Dataset, flag: str) -> None:
        takes = self.takes
        if self._labelled:
            takes = replace(takes, required=(*takes.required, "labels"))
        check_data(self._name, takes, self._config, self._model, source, flag)

    def collate(self, rows: LoadedBatch) -> Batch:
        positives = [sample.texts[0] for sample in rows.samples]
        lists = [x.negatives if "negatives" in self.takes else () for x in rows.samples]
        negatives = [text for texts in lists for text in texts]
        facts: Collated = {
            "negative_counts": torch.tensor([len(texts) for texts in lists]),
            "sample_keys": torch.tensor(rows.ids),
        }
        if self._labelled:
            facts["labels"] = torch.tensor([x.score for x in rows.samples], dtype=torch.float64)
        if self._config.mask_duplicates or "positive_ids" in self.takes.required:
            facts |= {"positive_ids": _digests(positives), "negative_ids": _digests(negatives)}
        return {
            "a": self._model.a.collate(rows.inputs),
            "b": self._collate_texts(positives, negatives),
            "facts": {name: x for name, x in facts.items() if name in self.takes},
        }

    def _collate_texts(self, positives: list[str], negatives: list[str]) -> Collated:
        return self._model.b.collate(positives + negatives)

    def encode(self, batch: Batch) -> Encoded:
        a, texts = self._model.a.embed(batch["a"]), self._model.b.embed(batch["b"])
        return Encoded(self._features(a, texts, batch["facts"]))

    def _features(self, a: Tensor, texts: Tensor, facts: Collated) -> dict[str, Tensor]:
        features = {"a": a, "b": texts[: len(a)], **facts}
        if "negatives" in self.takes:
            features["negatives"] = texts[len(a) :]
        if "a_mlp" in self.takes.required or "b_mlp" in self.takes.required:
            features |= self._model.head_features(a, features["b"])
        return features

    def arguments(self) -> dict[str, Tensor]:
        return {k: x for k, x in self._model.loss_arguments().items() if k in self.takes}

    def global_term(self, inputs: dict[str, Tensor], group: Group) -> Tensor:
        if "labels" in inputs:
            inputs = inputs | {"labels": inputs["labels"].detach().to(inputs["a"].dtype)}
        self.loss.group = group
        value = self.loss(*self.takes.pick(inputs))
        terms = list(value.values()) if isinstance(value, Mapping) else [value]
        if not terms or not all(isinstance(x, Tensor) and x.numel() == 1 for x in terms):
            raise UserError(
                f"the loss {self._name} must return one number as a tensor, or a dict of them to "
                "add up. Take the mean over the batch."
            )
        return (
            torch.stack([x.reshape(()) for x in terms]).sum()
            * self._config.coca_contrastive_loss_weight
        )

    def after_update(self) -> None:
        self._model.clamp_temperatures()


def _digests(texts: Sequence[str]) -> Tensor:
    encoded = (text.encode(errors="surrogatepass") for text in texts)
    digests = (hashlib.blake2b(text, digest_size=8).digest() for text in encoded)
    numbers = [int.from_bytes(digest, "little", signed=True) for digest in digests]
    return torch.tensor(numbers, dtype=torch.int64)
