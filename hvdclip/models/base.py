"""The interface that the trainer and the evaluators see of any model."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.config.model import TowerConfig
from hvdclip.data.batch import Transform
from hvdclip.errors import UserError
from hvdclip.models.layers import Layer

Collated = dict[str, Tensor]

FINE_TUNING_LR = 1e-5
_MAX_LOG_SCALE = math.log(100)


class Tower(ABC):
    """One side of a model: from prepared inputs to vectors. Its weights are the model's."""

    modality: str
    """Its name in `data.modalities.registry`."""
    has_views = False
    """It takes several views of a sample, which `embed_views` keeps apart."""
    pooling: str | None = None
    """Where a model leaves a choice: how the tower makes one vector of its outputs."""

    @abstractmethod
    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        """What the loader applies to each sample for this tower."""

    @abstractmethod
    def collate(self, inputs: Sequence[Any]) -> Collated:
        """Stack or tokenise one or more prepared inputs, on the CPU, in any thread."""

    @abstractmethod
    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        """[rows, width] vectors, not normalised, from `packed` on the model's device."""

    def embed(self, packed: Collated) -> Tensor:
        """Unit vectors in the shared space, in float32 or better."""
        return unit_vectors(self.encode(packed))

    def features(self, packed: Collated, *, projected: bool) -> Tensor:
        """What `--features` chooses between: unit vectors, or the output before the projection."""
        return self.embed(packed) if projected else self.encode(packed, projected=False)

    def embed_views(self, packed: Collated) -> Tensor:
        """Where it `has_views`: [rows, views, width] unit vectors."""
        raise NotImplementedError

    def embed_with_tokens(self, packed: Collated) -> tuple[Tensor, Tensor]:
        """In a model with a `decoder`: also the [rows, tokens, width] that it attends to."""
        raise NotImplementedError


def unit_vectors(vectors: Tensor) -> Tensor:
    wide = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    return nn.functional.normalize(wide, dim=-1)


class Decoder(ABC):
    """Predicts a caption's next token from the tokens of `Tower.embed_with_tokens`."""

    start: int
    end: int
    longest: int
    """The most tokens that it reads."""

    @abstractmethod
    def collate(self, captions: Sequence[str]) -> Collated:
        """`targets` are the tokens to predict, and `places` the flat positions that do so."""

    @abstractmethod
    def read(self, packed: Collated) -> tuple[Tensor, Tensor]:
        """Each caption's unit vector, and the text tower's state at each position."""

    @abstractmethod
    def attend(self, context: Tensor, states: Tensor) -> Tensor:
        """[rows, positions, width] hidden states, given the first tower's tokens as `context`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def next_logits(self, context: Tensor, prefixes: Tensor) -> Tensor:
        """[rows, vocabulary] for the token after each of the [rows, length] `prefixes`."""

    @abstractmethod
    def spell(self, tokens: Sequence[int]) -> str: ...


class TrainableModel(ABC):
    """What the trainer needs of any model, a user's own module included."""

    library: str
    """Names the builder that reads what `save_architecture` wrote."""
    network: nn.Module
    """All weights, under the model library's own key names."""
    vit_width: int | None = None
    """The width of the first tower if it is a vision transformer. It picks the AdamW preset."""
    default_loss = "clip"
    fine_tuning_lr: float | None = None
    """The default learning rate for its weights, if they are known to be pretrained."""

    @abstractmethod
    def loss_parameters(self) -> dict[str, nn.Parameter]:
        """Those of `logit_scale`, `logit_scale_t` (both stored as logs) and `logit_bias` it has."""

    @abstractmethod
    def configure_training(self, config: TowerConfig) -> None:
        """Lock towers, and turn on gradient checkpointing and compilation."""

    @abstractmethod
    def save_architecture(self, folder: Path) -> None:
        """Write all but the weights that rebuilding it needs: configs, tokenizer files."""

    def new_parts(self) -> list[nn.Module]:
        """Those that hvdclip has added to a pretrained model, and that LoRA trains in full."""
        return []

    def loss_arguments(self) -> dict[str, Tensor]:
        """The loss parameters as losses take them: scales exponentiated."""
        return {
            name: parameter.exp() if name.startswith("logit_scale") else parameter
            for name, parameter in self.loss_parameters().items()
        }

    @torch.no_grad()
    def clamp_temperatures(self) -> None:
        parameters = self.loss_parameters()
        # SigLIP's bias offsets a large scale, and its trained scales lie above 100.
        highest = None if "logit_bias" in parameters else _MAX_LOG_SCALE
        for name, parameter in parameters.items():
            if name.startswith("logit_scale"):
                parameter.clamp_(0, highest)


class TwoTowerModel(TrainableModel):
    """A model whose towers can be used one at a time, on data that hvdclip decodes."""

    a: Tower
    """Reads a sample's content."""
    b: Tower
    """Reads its texts."""
    decoder: Decoder | None = None
    notes: Sequence[str] = ()
    """What its user must be told with every result, such as that its weights are random."""

    @property
    def has_text_tower(self) -> bool:
        return True

    def tower_layers(self) -> tuple[list[Layer], list[Layer]]:
        """Each tower's, from the input up. A text encoder has only the second."""
        raise NotImplementedError

    def require_text_tower(self) -> None:
        """Raises a `UserError` for a single tower."""

    def with_prompts(self, query: str | None, document: str | None) -> TwoTowerModel:
        """The same weights, with other prompts. None keeps the model's own."""
        raise UserError(
            "only text encoders take prompts. Leave out --source-query-prompts and "
            "--source-document-prompts."
        )

    def head_features(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        """`a_mlp` and `b_mlp`, which CLAP's four terms take, from the towers' unit vectors."""
        raise UserError("this model has no MLP heads. Leave out --mlp-loss, or use an audio model.")
