"""Starts a new model from a timm image tower and a transformers text tower."""

from __future__ import annotations

import logging
from typing import Any

import torch
import transformers

from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError
from hvdclip.models.hf.model import TransformersModel, load_network, load_tokenizer
from hvdclip.models.loading import explaining, hub_json, quiet_transformers
from hvdclip.models.loss_needs import LossNeeds
from hvdclip.models.portable.timm_text import (
    TimmTextConfig,
    TimmTextModel,
    encoder_of,
    text_model_class,
)
from hvdclip.models.timm_models import create_trunk, data_config, has_weights

log = logging.getLogger(__name__)

_MOST_TOKENS = 512
# The towers are pretrained, but have yet to learn a shared space through new projections.
_ALIGNING_LR = 1e-4


def build(name: str, config: ModelConfig, needs: LossNeeds) -> TransformersModel:
    """`name` is IMAGE_TOWER+hf:TEXT_TOWER."""
    image_name, _, text_name = name.partition("+hf:")
    if not image_name or not text_name:
        raise UserError(
            f"--model timm:{name} needs two towers, as in "
            "timm:resnet18.a1_in1k+hf:distilbert/distilbert-base-uncased."
        )
    trunk, arguments = create_trunk(image_name)
    if not has_weights(image_name):
        log.info(
            "timm's %s has no tag such as .a1_in1k, so it starts from random weights.", image_name
        )
    text, tokenizer = _text_tower(text_name, config)
    data = data_config(trunk, arguments)
    with quiet_transformers(), explaining(f"cannot pair {image_name} with {text_name}"):
        # A model's `num_features` is not always the width of what it pools.
        with torch.no_grad():
            width = trunk.eval()(torch.zeros(1, *data["input_size"])).shape[1]
        settings = {k: x for k, x in text.config.to_dict().items() if k != "_name_or_path"}
        network = TimmTextModel(
            TimmTextConfig(
                timm_architecture=trunk.pretrained_cfg["architecture"],
                timm_arguments=arguments,
                vision_width=width,
                text_settings=settings,
            )
        )
        network.vision_model.timm_model.load_state_dict(trunk.state_dict())
        network.text_model.load_state_dict(encoder_of(text).state_dict())
    model = TransformersModel(network, _processor(data), tokenizer)
    model.fine_tuning_lr = _ALIGNING_LR if has_weights(image_name) else None
    return model.start(config.pretrained, config, needs)


def _text_tower(name: str, config: ModelConfig) -> tuple[Any, Any]:
    content = hub_json(name, "config.json")
    if content.get("model_type") not in transformers.CONFIG_MAPPING or "text_config" in content:
        raise UserError(
            f"hf:{name} is not a text model that transformers itself can build. Pair one such as "
            "BERT, T5 or GPT-2."
        )
    with quiet_transformers(), explaining(f"cannot build {name}"):
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if hasattr(settings, "use_cache"):
            settings.use_cache = False
        text = load_network(text_model_class(settings), name, settings, optional=("pooler.",))
        tokenizer = load_tokenizer(name, settings, trust_remote_code=config.trust_remote_code)
    tokenizer.model_max_length = min(tokenizer.model_max_length, _MOST_TOKENS)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return text, tokenizer


def _processor(data: dict[str, Any]) -> Any:
    """timm's evaluation transform, as a processor that transformers can load again."""
    _, height, width = data["input_size"]
    scaled = {"height": int(height / data["crop_pct"]), "width": int(width / data["crop_pct"])}
    keeps_shape = height == width and data["crop_mode"] != "squash"
    return transformers.CLIPImageProcessor(
        size={"shortest_edge": scaled["height"]} if keeps_shape else scaled,
        crop_size={"height": height, "width": width},
        resample=2 if data["interpolation"] == "bilinear" else 3,
        image_mean=list(data["mean"]),
        image_std=list(data["std"]),
    )
