"""Settings of `hvdclip export`."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import REQUIRED, flag
from hvdclip.config.model import FAST_PATH_HELP


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    run: str = flag(
        REQUIRED,
        "The model to export: a run folder, a checkpoint, or anything else that --model takes.",
        positional=True,
        place="source",
    )
    output: str = flag(
        REQUIRED, "The folder for the export, which must be new or empty.", place="path"
    )
    format: str | None = flag(
        None,
        "The library whose layout the export has.",
        choices=["open_clip", "transformers", "sentence-transformers"],
        unset="the model's own library",
    )
    pretrained: str | None = flag(
        None, "The weights to export, as an open_clip tag or a file.", unset="none"
    )
    trust_remote_code: bool = flag(False, "Allow Python code that comes with a model to run.")
    fast_path: bool = flag(True, FAST_PATH_HELP)
