"""Which loss training minimises."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hvdclip.config.fields import flag
from hvdclip.config.key_values import key_values
from hvdclip.config.sources import split_by_source
from hvdclip.errors import UserError


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    loss: str | None = flag(
        None,
        "The training loss: a name such as contrastive, or your own as package.module:name.",
        unset="clip; siglip for a model with a logit bias; infonce for a text encoder",
        trajectory=True,
        follows_model=True,
    )
    loss_options: tuple[str, ...] = flag(
        (), "The loss's arguments as KEY=VALUE, such as temperature=0.05.", trajectory=True
    )
    source_losses: str | None = flag(
        None,
        "The loss of each dataset of `--train-data A::B`, such as infonce::cosine_similarity.",
        unset="--loss for all",
        trajectory=True,
    )
    siglip: bool = flag(False, "Use SigLIP's sigmoid loss and its learned bias.", trajectory=True)
    mlp_loss: bool = flag(
        False,
        "Use CLAP's four-term loss, which adds MLP heads and a second temperature.",
        trajectory=True,
    )
    kappa: float = flag(
        0.0,
        "The κ of CLAP's sample weighting in the loss; 0 turns the weighting off.",
        minimum=0,
        trajectory=True,
    )
    hard_negatives: int | None = flag(
        None,
        "Give each row of text data this many hard negatives, by dropping or repeating some.",
        unset="all that the row has",
        minimum=0,
        maximum=4096,
        trajectory=True,
    )
    mask_duplicates: bool = flag(
        False,
        "Do not count a pair with the same caption or the same file as a negative; with infonce, a "
        "copy of the row's positive.",
        trajectory=True,
    )
    matryoshka_dims: tuple[int, ...] = flag(
        (),
        "Also train the vectors cut to each of these widths, such as 256 64, which must be below "
        "the model's own (Matryoshka training).",
        minimum=1,
        trajectory=True,
    )
    distill_model: str | None = flag(
        None,
        "A frozen teacher whose similarities the model also learns (distillation), named as for "
        "--model.",
        unset="none",
        trajectory=True,
        place="source",
    )
    distill_pretrained: str | None = flag(
        None, "The teacher's weights, as an open_clip tag or a file.", unset="none", trajectory=True
    )
    distill_weight: float = flag(
        1.0, "The weight with which the distillation loss is added.", minimum=0, trajectory=True
    )
    coca_caption_loss_weight: float = flag(
        2.0, "The weight of a CoCa model's caption loss.", minimum=0, trajectory=True
    )
    coca_contrastive_loss_weight: float = flag(
        1.0,
        "The weight of a CoCa model's contrastive loss.",
        minimum=0,
        trajectory=True,
    )

    def __post_init__(self) -> None:
        if self.siglip and self.loss not in (None, "siglip"):
            raise UserError(f"--siglip and --loss {self.loss} name two losses. Keep one.")
        if self.source_losses is not None and (self.loss or self.siglip or "" in self.names("")):
            raise UserError(
                "--source-losses must name the loss of every dataset, as in infonce::contrastive. "
                "Do so, and leave out --loss and --siglip."
            )
        if "hard_negatives" in self.options():
            raise UserError("give --hard-negatives, which is not one of the --loss-options.")
        if len(set(self.matryoshka_dims)) < len(self.matryoshka_dims):
            raise UserError("--matryoshka-dims has a width twice. Give each once.")
        if self.distill_model and not self.distill_weight:
            raise UserError("--distill-weight 0 ignores the teacher. Leave out --distill-model.")
        for name in () if self.distill_model else ("distill_pretrained", "distill_weight"):
            if getattr(self, name) != getattr(LossConfig, name):
                raise UserError(f"--{name.replace('_', '-')} needs a teacher. Add --distill-model.")

    def name(self, default: str) -> str:
        return "siglip" if self.siglip else self.loss or default

    def names(self, default: str) -> list[str]:
        """That of each source, or the one for all."""
        if self.source_losses is None:
            return [self.name(default)]
        return [x.strip() for x in split_by_source(self.source_losses)]

    def options(self) -> dict[str, Any]:
        """The keyword arguments of the loss."""
        shorthands = {"mlp_loss": self.mlp_loss, "weight_loss_kappa": self.kappa}
        options: dict[str, Any] = {key: x for key, x in shorthands.items() if x}
        for key, value, _ in key_values("--loss-options", self.loss_options, "margin=0.3"):
            if key in options:
                raise UserError(f"the loss's option {key} is given twice. Keep one.")
            options[key] = value
        return options
