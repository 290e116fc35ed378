"""One side of a text encoder: a prompt, a tokenizer, and pooling."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdclip.data.batch import Transform
from hvdclip.data.modalities.text import TextTransform
from hvdclip.models.base import Collated, Tower
from hvdclip.models.text.recipe import TextRecipe
from hvdclip.models.text_masks import masks_without_waits

# A further pass through the encoder costs about as much as this many tokens.
_PASS_ON_A_CPU, _PASS_ON_A_GPU = 96, 8192
# A tokenizer refuses to change its truncation while another thread uses it.
_TOKENIZING = threading.Lock()


class EncoderTower(Tower):
    modality = "text"

    def __init__(self, network: Any, tokenizer: Any, recipe: TextRecipe, prompt: str) -> None:
        self._network, self._tokenizer, self._recipe = network, tokenizer, recipe
        self.prompt, self.forward = prompt, network
        self._unpooled = 0
        if prompt and not recipe.include_prompt:
            (alone,) = self._tokenize([""])
            self._unpooled = len(alone) - (alone[-1] in tokenizer.all_special_ids)

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        return TextTransform()

    def collate(self, inputs: Sequence[Any]) -> Collated:
        """Texts of like length make a group, which is padded to its own longest. A group
        without padding has no mask."""
        texts = self._tokenize(inputs)
        lengths = np.array([len(text) for text in texts])
        order = lengths.argsort(kind="stable")
        cost = _PASS_ON_A_CPU if self._network.device.type == "cpu" else _PASS_ON_A_GPU
        packed = {"rows": torch.from_numpy(order.argsort())}
        for number, rows in enumerate(_groups(order, lengths, cost)):
            real = np.arange(lengths[rows[-1]]) < lengths[rows, None]
            tokens = np.full(real.shape, self._tokenizer.pad_token_id)
            tokens[real] = [token for row in rows for token in texts[row]]
            packed[f"tokens.{number}"] = torch.from_numpy(tokens)
            if not real.all():
                packed[f"real.{number}"] = torch.from_numpy(real)
        return packed

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        groups = range(sum(name.startswith("tokens.") for name in packed))
        parts = [self._pool(packed[f"tokens.{x}"], packed.get(f"real.{x}")) for x in groups]
        pooled = torch.cat(parts).index_select(0, packed["rows"])
        return self._network.dense_layers(pooled) if projected else pooled

    def encode_padded(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        """Like `encode`, of a tokenizer's output for the prompted texts, padded on the right."""
        return self._network.dense_layers(self._pool(tokens, attention_mask.bool()))

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [self.prompt + text for text in texts]
        texts = [text.lower() for text in texts] if self._recipe.lower_case else texts
        with _TOKENIZING:
            encoded = self._tokenizer(texts, truncation=True, max_length=self._recipe.max_length)
        return [tokens or [self._tokenizer.pad_token_id] for tokens in encoded["input_ids"]]

    def _pool(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        real = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask
        with masks_without_waits(tokens.device, is_padded=mask is not None):
            states = self.forward(input_ids=tokens, attention_mask=real.long())[0]
        states = states.to(torch.promote_types(states.dtype, torch.float32))
        places, last = torch.arange(real.shape[1], device=real.device), real.sum(1) - 1
        first = last.clamp(max=self._unpooled)
        counted = (real & (places >= first[:, None]))[:, :, None]
        rows = torch.arange(states.shape[0], device=real.device)

        def pooled(mode: str) -> Tensor:
            if mode in ("cls", "lasttoken"):
                return states[rows, first if mode == "cls" else last]
            if mode == "max":
                return states.masked_fill(~counted, -torch.inf).amax(1)
            weights = counted * (places[:, None] + 1) if mode == "weightedmean" else counted
            total = weights.sum(1).to(states.dtype)
            divisor = total.sqrt() if mode == "mean_sqrt_len_tokens" else total
            return (states * weights).sum(1) / divisor

        return torch.cat([pooled(mode) for mode in self._recipe.pooling], dim=1)


def _groups(rows: np.ndarray, lengths: np.ndarray, cost: int) -> Iterator[np.ndarray]:
    """Cuts `rows`, which are sorted by length, wherever that spares over `cost` cells."""
    spared = np.arange(1, len(rows) + 1) * (lengths[rows[-1]] - lengths[rows])
    if spared.max() <= cost:
        yield rows
        return
    for part in np.split(rows, [spared.argmax() + 1]):
        yield from _groups(part, lengths, cost)
