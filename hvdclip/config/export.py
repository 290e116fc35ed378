"""Settings of `hvdclip export`."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import REQUIRED, flag
from hvdclip.config.model import FAST_PATH_HELP


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    run: str = flag(
        REQUIRED,
        "A run, one of its checkpoints, or any other --model.",
        positional=True,
        place="source",
    )
    output: str = flag(REQUIRED, "The folder to write, which must be new or empty.", place="path")
    format: str | None = flag(
        None,
        "The library that is to load the export.",
        choices=["open_clip", "transformers", "sentence-transformers"],
        unset="the model's own",
    )
    pretrained: str | None = flag(None, "An open_clip tag or a file of weights.", unset="none")
    trust_remote_code: bool = flag(False, "Run the code that comes with a model.")
    fast_path: bool = flag(True, FAST_PATH_HELP)
