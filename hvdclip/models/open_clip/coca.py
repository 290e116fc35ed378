"""The caption decoder of open_clip's CoCa."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.models.base import Collated, Decoder, unit_vectors
from hvdclip.models.open_clip.private import encode_text_with_tokens


class CaptionDecoder(Decoder):
    def __init__(self, network: Any, tokenizer: Any) -> None:
        self._network, self._tokenizer = network, tokenizer
        self.start, self.end = tokenizer.sot_token_id, tokenizer.eot_token_id
        self.longest = min(tokenizer.context_length, network.context_length)

    @staticmethod
    def fits(network: Any) -> bool:
        """A text tower that sees a caption's future would let the decoder copy it."""
        if not hasattr(network, "text_decoder"):
            return False
        text = network.text
        return not hasattr(text, "config") and getattr(text, "attn_mask", True) is not None

    def collate(self, captions: Sequence[str]) -> Collated:
        # The usual tokenizer pads with a real token, so only its mask tells a caption's length.
        tokens, real = self._tokenizer(list(captions), output_mask=True)
        counted = real[:, 1 : min(int(real.sum(1).max()), self.longest)]
        return {
            "tokens": tokens,
            "counted": counted,
            "places": counted.flatten().nonzero().flatten(),
            "targets": tokens[:, 1 : counted.shape[1] + 1][counted],
        }

    def read(self, packed: Collated) -> tuple[Tensor, Tensor]:
        # The pooled token stands after the padding, which therefore cannot be cut before this.
        vectors, states = encode_text_with_tokens(self._network, packed["tokens"])
        return unit_vectors(vectors), states[:, : packed["counted"].shape[1]]

    def attend(self, context: Tensor, states: Tensor) -> Tensor:
        return self._network.text_decoder(context, states, return_hidden=True)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, *self._network.text_decoder.lm_head_params)

    def next_logits(self, context: Tensor, prefixes: Tensor) -> Tensor:
        states = encode_text_with_tokens(self._network, prefixes)[1]
        logits = self.logits(self.attend(context, states)[:, -1])
        logits[:, self.start] = logits[:, self._tokenizer.vocab_size :] = -torch.inf
        return logits

    def spell(self, tokens: Sequence[int]) -> str:
        return " ".join(self._tokenizer.decode(list(tokens), skip_special_tokens=True).split())
