"""The keywords of open_clip's and CLAP's losses, so that their scripts run on ours."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

OUR_NAMES = {
    "image_features": "a",
    "audio_features": "a",
    "text_features": "b",
    "logit_scale_a": "logit_scale",
    "audio_features_mlp": "a_mlp",
    "text_features_mlp": "b_mlp",
}


def refuse_others(owner: str, given: Collection[str], ignored: Collection[str]) -> None:
    for name in given:
        if name not in ignored:
            raise TypeError(f"{owner} got an unexpected keyword argument {name!r}")


def under_our_names(owner: str, foreign: Mapping[str, Any], **ours: Any) -> list[Any]:
    """The values of `ours`, in order, each taken from `foreign` if it came under another name."""
    refuse_others(owner, foreign, [name for name in OUR_NAMES if OUR_NAMES[name] in ours])
    for name, value in foreign.items():
        if ours[OUR_NAMES[name]] is not None:
            raise TypeError(f"{owner} got {OUR_NAMES[name]!r} twice, once as {name!r}")
        ours[OUR_NAMES[name]] = value
    if ours["a"] is None or ours["b"] is None:
        raise TypeError(f"{owner} needs the features of both towers")
    return list(ours.values())


def as_output(loss: Tensor, output_dict: bool) -> Any:
    return {"contrastive_loss": loss} if output_dict else loss
