"""What `--force-image-size` and `--force-context-length` refuse, in any model library."""

from __future__ import annotations

from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError

_OTHERWISE = {
    "force_image_size": "Leave it out.",
    "force_context_length": "Leave it out. A text encoder takes --max-length.",
}


def refuse_forced_sizes(config: ModelConfig) -> None:
    for name, remedy in _OTHERWISE.items():
        if getattr(config, name) is not None:
            raise UserError(
                f"--{name.replace('_', '-')} is for open_clip's models, and for transformers' "
                f"CLIP, SigLIP and Chinese-CLIP, but not for {config.model}. {remedy}"
            )


def require_a_patch(side: int, patch: int) -> None:
    if side < patch:
        raise UserError(f"--force-image-size {side} is less than one patch. Give {patch} or more.")
