"""Settings of `hvdclip export`."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import REQUIRED, flag
from hvdclip.config.model import FAST_PATH_HELP, names_a_checkpoint
from hvdclip.config.weights import WeightChoice
from hvdclip.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    run: str = flag(
        REQUIRED,
        "The model to export: a run folder, a checkpoint, or anything else that --model takes.",
        positional=True,
        place="source",
    )
    output: str | None = flag(
        None,
        "The folder for the export, which must be new or empty.",
        unset="one in exports/, named after the model and these flags",
        place="path",
    )
    checkpoint: str | None = flag(
        None,
        "The checkpoint of a run folder to export: best, last, or a step, where 0 is the start.",
        unset="the last",
    )
    weights: WeightChoice
    format: str | None = flag(
        None,
        "The library whose layout the export has, or onnx for an ONNX file of each tower.",
        choices=["open_clip", "transformers", "sentence-transformers", "onnx"],
        unset="the model's own library",
    )
    pretrained: str | None = flag(
        None, "The weights to export, as an open_clip tag or a file.", unset="none"
    )
    trust_remote_code: bool = flag(False, "Allow Python code that comes with a model to run.")
    fast_path: bool = flag(True, FAST_PATH_HELP)

    def __post_init__(self) -> None:
        if self.checkpoint is not None and not names_a_checkpoint(self.checkpoint):
            raise UserError(
                f"--checkpoint is {self.checkpoint[:50]!r}, but needs best, last or a step."
            )
