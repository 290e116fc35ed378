"""Settings of `hvdclip check`."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.data import ReadConfig
from hvdclip.config.fields import REQUIRED, flag
from hvdclip.config.model import EncoderConfig, ModelOptions


@dataclass(frozen=True, kw_only=True)
class CheckConfig:
    data: str = flag(
        REQUIRED,
        "The dataset to check: a table, shards or a folder.",
        positional=True,
        place="source",
    )
    read: ReadConfig
    split: str | None = flag(
        None,
        "The split to check, if the data has several.",
        unset="the first split",
        choices=["train", "val", "test"],
    )
    limit: int | None = flag(
        None, "Decode only this many samples, spread over the data.", unset="all", minimum=1
    )
    json: bool = flag(False, "Print the findings as JSON, with every bad sample.")
    preview: str | None = flag(None, "Write a grid of augmented samples to this PNG file.")
    image_size: int = flag(
        224, "The side of each image in the --preview file, in pixels.", minimum=8, maximum=1024
    )
    aug_cfg: tuple[str, ...] = flag((), "The data augmentation for --preview, as KEY=VALUE.")
    model: str | None = flag(
        None,
        "Also list the samples whose caption or label this model believes least, and show those in "
        "--preview.",
        place="source",
    )
    top: int = flag(36, "How many samples --model lists.", minimum=1, maximum=100_000)
    classnames: str | None = flag(
        None,
        "A file with one class name on each line, for --model on data that has only labels.",
        unset="the data's own, or ImageNet's",
    )
    templates: str | None = flag(
        None,
        "A file with one prompt template on each line, for --model on data that has only labels.",
        unset="the data's own, or the 80 of the CLIP paper",
    )
    options: ModelOptions
    encoder: EncoderConfig
