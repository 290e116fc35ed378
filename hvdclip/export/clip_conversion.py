"""Turns a plain open_clip ViT into transformers' CLIP."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import open_clip
import torch
import transformers
from open_clip.model import CLIPTextCfg, CLIPVisionCfg
from torch import Tensor

from hvdclip.errors import UserError
from hvdclip.export.for_transformers import TransformersLayout
from hvdclip.models.hf.model import TransformersModel
from hvdclip.models.open_clip.model import OpenClipModel

# transformers' CLIP has a setting for each of these. Every other must be at its default.
_SIZES = {"layers", "width", "mlp_ratio", "output_tokens"}
_FREE = {
    "vision_cfg": {*_SIZES, "head_width", "patch_size", "image_size", "patch_dropout"},
    "text_cfg": {*_SIZES, "heads", "context_length", "vocab_size"},
}

_FULL_NAMES = {
    "logit_scale": "logit_scale",
    "visual.class_embedding": "vision_model.embeddings.class_embedding",
    "visual.conv1.weight": "vision_model.embeddings.patch_embedding.weight",
    "visual.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    "token_embedding.weight": "text_model.embeddings.token_embedding.weight",
    "positional_embedding": "text_model.embeddings.position_embedding.weight",
}
_TRANSPOSED = {"visual.proj": "visual_projection", "text_projection": "text_projection"}
_PARTS = {
    "visual.ln_pre.": "vision_model.pre_layrnorm.",
    "visual.ln_post.": "vision_model.post_layernorm.",
    "visual.transformer.resblocks.": "vision_model.encoder.layers.",
    "ln_final.": "text_model.final_layer_norm.",
    "transformer.resblocks.": "text_model.encoder.layers.",
    ".ln_1.": ".layer_norm1.",
    ".ln_2.": ".layer_norm2.",
    ".attn.": ".self_attn.",
    ".c_fc.": ".fc1.",
    ".c_proj.": ".fc2.",
}


class ConvertedClipLayout(TransformersLayout):
    def __init__(self, model: OpenClipModel, *, trust_remote_code: bool) -> None:
        super().__init__(_convert(model), trust_remote_code=False)
        self.processor_options = {"backend": "pil"}

    def notes(self) -> list[str]:
        return [
            *super().notes(),
            "transformers may place a centre crop one pixel from where open_clip does, and does "
            "not mend curly quotes or HTML entities in a text. Such inputs give slightly other "
            "vectors than in the run.",
        ]


def _convert(model: OpenClipModel) -> TransformersModel:
    if obstacle := next(_obstacles(model), None):
        raise UserError(
            f"transformers' CLIP cannot hold this model, which has {obstacle}. "
            "Use --format open_clip."
        )
    settings, tokenizer = model.model_cfg, model.b.tokenizer
    vision, text = CLIPVisionCfg(**settings["vision_cfg"]), CLIPTextCfg(**settings["text_cfg"])
    side, patch = model.network.visual.image_size[0], model.network.visual.patch_size[0]

    def tower(own: Any, heads: int) -> dict[str, Any]:
        return {
            "hidden_size": own.width,
            "intermediate_size": int(own.width * own.mlp_ratio),
            "num_hidden_layers": own.layers,
            "num_attention_heads": heads,
            "hidden_act": "quick_gelu" if settings.get("quick_gelu") else "gelu",
            "projection_dim": settings["embed_dim"],
        }

    config = transformers.CLIPConfig(
        projection_dim=settings["embed_dim"],
        vision_config=tower(vision, vision.width // vision.head_width)
        | {"image_size": side, "patch_size": patch},
        text_config=tower(text, text.heads)
        | {"vocab_size": text.vocab_size, "max_position_embeddings": text.context_length},
    )
    network = transformers.CLIPModel._from_config(config, dtype=torch.float32)
    network.load_state_dict(dict(_renamed(model.network.state_dict())))
    converted = TransformersModel(
        network, _processor(model.a.preprocess_cfg, side), _tokenizer(tokenizer)
    )
    if "logit_bias" in model.loss_parameters():
        network.logit_bias = model.network.logit_bias
    return converted


def _obstacles(model: OpenClipModel) -> Iterator[str]:
    if isinstance(model.network, open_clip.CoCa):
        yield "a caption decoder"
    for key, defaults in [("vision_cfg", CLIPVisionCfg()), ("text_cfg", CLIPTextCfg())]:
        for name, value in model.model_cfg[key].items():
            if name not in _FREE[key] and value != dataclasses.asdict(defaults).get(name):
                yield f"{key}.{name} = {value}"
    visual = model.network.visual
    if not hasattr(visual, "patch_size"):
        yield "a ResNet"
    if len(set(visual.image_size)) > 1 or len(set(visual.patch_size)) > 1:
        yield "images or patches that are not square"
    if model.a.preprocess_cfg["resize_mode"] == "longest":
        yield "resize_mode = longest"


def _renamed(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights.items():
        name = name.removeprefix("text.")
        if name in _FULL_NAMES:
            yield _FULL_NAMES[name], tensor.reshape(()) if name == "logit_scale" else tensor
        elif name in _TRANSPOSED:
            yield f"{_TRANSPOSED[name]}.weight", tensor.T
        elif name != "logit_bias":
            for old, new in _PARTS.items():
                name = name.replace(old, new)
            if joined := re.fullmatch(r"(.*)in_proj_(weight|bias)", name):
                for letter, third in zip("qkv", tensor.chunk(3), strict=True):
                    yield f"{joined[1]}{letter}_proj.{joined[2]}", third
            else:
                yield name, tensor


def _processor(settings: dict[str, Any], side: int) -> Any:
    square, crops = {"height": side, "width": side}, settings["resize_mode"] == "shortest"
    mean, std = (
        torch.tensor(settings[x], dtype=torch.float64).expand(3).tolist() for x in ("mean", "std")
    )
    return transformers.CLIPImageProcessor(
        size={"shortest_edge": side} if crops else square,
        do_center_crop=crops,
        crop_size=square,
        resample=2 if settings["interpolation"] == "bilinear" else 3,
        image_mean=mean,
        image_std=std,
    )


def _tokenizer(own: Any) -> Any:
    marks = {own.sot_token_id: "<|startoftext|>", own.eot_token_id: "<|endoftext|>"}
    return transformers.CLIPTokenizer(
        vocab={marks.get(number, token): number for token, number in own.encoder.items()},
        merges=sorted(own.bpe_ranks, key=own.bpe_ranks.get),
        model_max_length=own.context_length,
    )
