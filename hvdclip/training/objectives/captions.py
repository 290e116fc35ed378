"""CoCa's objective: a contrastive loss, and the token loss of each caption given its image."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hvdclip.config.loss import LossConfig
from hvdclip.data.dataset import Dataset
from hvdclip.losses.base import widened
from hvdclip.models.base import Collated, TwoTowerModel
from hvdclip.training.objectives.base import Batch, Encoded
from hvdclip.training.objectives.pairs import PairObjective

# The logits of more tokens than this are not kept, but computed again in the backward pass.
_TOKENS_AT_ONCE = 2048


class CaptionObjective(PairObjective):
    """The token loss is a per-sample term, so the trainer divides it by the global token count."""

    def __init__(self, model: TwoTowerModel, config: LossConfig, dataset: Dataset) -> None:
        super().__init__(model, config, dataset)
        assert model.decoder is not None
        self._decoder = model.decoder

    def _collate_texts(self, positives: list[str], negatives: list[str]) -> Collated:
        assert not negatives
        return self._decoder.collate(positives)

    def count(self, batch: Batch) -> int:
        return len(batch["b"]["targets"])

    def encode(self, batch: Batch) -> Encoded:
        captions = batch["b"]
        a, context = self._model.a.embed_with_tokens(batch["a"])
        b, states = self._decoder.read(captions)
        features = self._features(a, b, batch["extras"])
        if self.network.training and not torch.is_grad_enabled():
            return Encoded(features)
        hidden = self._decoder.attend(context, states).flatten(0, 1)
        term = self._token_loss(hidden.index_select(0, captions["places"]), captions["targets"])
        return Encoded(features, term * self._config.coca_caption_loss_weight)

    def _token_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        def summed(hidden: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(widened(self._decoder.logits(hidden)), targets, reduction="sum")

        if len(targets) <= _TOKENS_AT_ONCE:
            return summed(hidden, targets)
        parts = zip(hidden.split(_TOKENS_AT_ONCE), targets.split(_TOKENS_AT_ONCE), strict=True)
        return torch.stack([checkpoint(summed, *x, use_reentrant=False) for x in parts]).sum()
