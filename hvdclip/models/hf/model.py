"""transformers' two-tower models, for images and for audio."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn

from hvdclip.config.model import PRESETS, ModelConfig, TowerConfig
from hvdclip.errors import UserError
from hvdclip.models import layers
from hvdclip.models.base import FINE_TUNING_LR, TwoTowerModel
from hvdclip.models.hf.sizes import set_context_length, set_image_size
from hvdclip.models.hf.towers import TOKENIZER_LOCK, AudioTower, ImageTower, TextTower
from hvdclip.models.loading import explaining, hub_json, quiet_transformers, read_weights
from hvdclip.models.loss_needs import LossNeeds
from hvdclip.models.mlp_head import MlpHead
from hvdclip.models.portable.timm_text import TimmTextConfig, TimmTextModel
from hvdclip.models.portable.tiny_audio import TinyAudioConfig, TinyAudioModel
from hvdclip.models.sizes import refuse_forced_sizes

log = logging.getLogger(__name__)

# What a loss adds to a network. transformers' classes have no place for these.
_HEADS = ("audio_transform", "text_transform")
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.index.json", "*.h5", "*.msgpack", "*.pt", "*.pth")


@dataclass(frozen=True)
class _Family:
    network: str | type
    """Its class, or that class's name in transformers."""
    reads_audio: bool = False
    reads_padding: bool = False
    """It was trained on texts padded to full length with no mask, and fails on any others."""
    text_pooling: Literal["own", "first", "mean"] = "own"
    locks_projections: bool = True
    is_resizable: bool = False


# By `model_type`. The builder lists these too, so as to choose without importing transformers.
_FAMILIES = {
    "clip": _Family("CLIPModel", is_resizable=True),
    "siglip": _Family("SiglipModel", reads_padding=True, is_resizable=True),
    "chinese_clip": _Family("ChineseCLIPModel", text_pooling="first", is_resizable=True),
    "clap": _Family("ClapModel", reads_audio=True),
    TinyAudioConfig.model_type: _Family(TinyAudioModel, reads_audio=True),
    TimmTextConfig.model_type: _Family(TimmTextModel, text_pooling="mean", locks_projections=False),
}

# An export of these names its own copy of their code, which need not run here.
for _config in (TinyAudioConfig, TimmTextConfig):
    transformers.AutoConfig.register(_config.model_type, _config)


class TransformersModel(TwoTowerModel):
    library = "transformers"
    network: Any
    a: ImageTower | AudioTower
    b: TextTower

    def __init__(self, network: Any, processor: Any, tokenizer: Any) -> None:
        self.network, config = network, network.config
        self._family = family = _FAMILIES[config.model_type]
        self._own_names = set(network.state_dict())
        if family.reads_audio:
            self.a = AudioTower(network.audio_model, network.audio_projection, processor)
        else:
            projection = getattr(network, "visual_projection", None)
            self.a = ImageTower(network.vision_model, projection, processor)
            self.vit_width = _vit_width(network)
        self.b = TextTower(
            network.text_model,
            getattr(network, "text_projection", None),
            tokenizer,
            reads_padding=family.reads_padding,
            pooling=family.text_pooling,
        )

    def loss_parameters(self) -> dict[str, nn.Parameter]:
        names = {"logit_scale": "logit_scale_a" if self._family.reads_audio else "logit_scale"}
        if hasattr(self.network, "logit_bias"):
            names["logit_bias"] = "logit_bias"
        if hasattr(self.network, _HEADS[0]):
            names["logit_scale_t"] = "logit_scale_t"
        return {name: self.network.get_parameter(own) for name, own in names.items()}

    def head_features(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        if not hasattr(self.network, _HEADS[0]):
            return super().head_features(a, b)
        return {"a_mlp": self.network.audio_transform(a), "b_mlp": self.network.text_transform(b)}

    def new_parts(self) -> list[nn.Module]:
        projections = (
            [] if self._family.locks_projections else [self.a.projection, self.b.projection]
        )
        heads = [getattr(self.network, name, None) for name in _HEADS]
        return [x for x in (*projections, *heads) if x is not None]

    def tower_layers(self) -> tuple[list[layers.Layer], list[layers.Layer]]:
        image, text = (
            layers.layers_of(x.encoder, x.projection.parameters() if x.projection else ())
            for x in (self.a, self.b)
        )
        return image, text

    def configure_training(self, config: TowerConfig) -> None:
        for tower, is_locked, unlocked in [
            (self.a, config.lock_image, config.lock_image_unlocked_groups),
            (self.b, config.lock_text, config.lock_text_unlocked_layers),
        ]:
            if is_locked:
                head = tower.projection if self._family.locks_projections else None
                stack = layers.layers_of(tower.encoder, head.parameters() if head else ())
                layers.lock(stack, unlocked)
            if config.grad_checkpointing:
                layers.recompute_in_backward(tower.encoder)
            if config.torchcompile:
                tower.compile()
        if config.lock_image and config.lock_image_freeze_bn_stats:
            layers.freeze_statistics(self.a.encoder)

    def save_architecture(self, folder: Path) -> None:
        self.network.config.save_pretrained(folder)
        self.a.processor.save_pretrained(folder)
        with TOKENIZER_LOCK:
            self.b.forget_last_call()
            self.b.tokenizer.save_pretrained(folder)

    def own_weights(self) -> dict[str, Tensor]:
        """Without what a loss has added."""
        return {k: x for k, x in self.network.state_dict().items() if k in self._own_names}

    def start(
        self, weights: str | Path | None, config: ModelConfig, needs: LossNeeds
    ) -> TransformersModel:
        """Load a file of weights, if any, add what the loss `needs`, and take any forced sizes."""
        if weights is not None:
            self._load(Path(weights))
            self.fine_tuning_lr = FINE_TUNING_LR
        self._add(bias=needs.bias, heads=needs.heads)
        if not self._family.is_resizable:
            refuse_forced_sizes(config)
        if config.force_image_size:
            set_image_size(self.network, self.a.processor, config.force_image_size)
            self.a = ImageTower(self.a.encoder, self.a.projection, self.a.processor)
        if config.force_context_length:
            set_context_length(self.network, self.b.tokenizer, config.force_context_length)
        return self

    def _load(self, path: Path) -> None:
        weights = read_weights(path)
        has_heads = any(name.startswith(_HEADS) for name in weights)
        self._add(bias="logit_bias" in weights, heads=has_heads)
        with explaining(f"cannot load {path}"):
            expected = self.network.state_dict()
            # Older releases of transformers stored these constants with the weights.
            stale = [x for x in weights if x.endswith("_ids") and x not in expected]
            self.network.load_state_dict({k: x for k, x in weights.items() if k not in stale})

    @torch.no_grad()
    def _add(self, *, bias: bool, heads: bool) -> None:
        if bias and not hasattr(self.network, "logit_bias"):
            self.loss_parameters()["logit_scale"].fill_(math.log(10))
            self.network.logit_bias = nn.Parameter(torch.tensor(-10.0))
        if heads and self._family.reads_audio and not hasattr(self.network, _HEADS[0]):
            for name in _HEADS:
                self.network.add_module(name, MlpHead(self.network.config.projection_dim))


def build(name: str, config: ModelConfig, needs: LossNeeds) -> TransformersModel:
    folder = Path(name)
    is_empty = folder.is_dir() and not any(any(folder.glob(x)) for x in _WEIGHT_FILES)
    if is_empty and not config.pretrained and config.model not in PRESETS:
        log.warning("%s holds no weights, so the model starts from random ones", name)
    model = _open(name, config, with_weights=not is_empty and not config.pretrained)
    model.fine_tuning_lr = None if is_empty else FINE_TUNING_LR
    return model.start(config.pretrained, config, needs)


def restore(
    folder: Path, weights: Path, config: ModelConfig, needs: LossNeeds
) -> TransformersModel:
    return _open(str(folder), config, with_weights=False).start(weights, config, needs)


def _open(name: str, config: ModelConfig, *, with_weights: bool) -> TransformersModel:
    family = _FAMILIES[hub_json(name, "config.json")["model_type"]]
    trust = {"trust_remote_code": config.trust_remote_code}
    with quiet_transformers(), explaining(f"cannot build {name}"):
        is_ours = isinstance(family.network, type)
        kind: Any = family.network if is_ours else getattr(transformers, str(family.network))
        settings = kind.config_class.from_pretrained(name)
        vars(settings).pop("auto_map", None)
        if is_ours and settings.format_version > kind.config_class.format_version:
            raise UserError(f"{name} was written by a later hvdclip. Upgrade hvdclip to read it.")
        if family.reads_audio:
            processor = transformers.ClapFeatureExtractor.from_pretrained(name)
            # The extractor's default suits only a model with fusion.
            fuses = not is_ours and settings.audio_config.enable_fusion
            processor.truncation = processor.truncation if fuses else "rand_trunc"
        else:
            processor = transformers.AutoImageProcessor.from_pretrained(name, **trust)
        tokenizer = load_tokenizer(name, getattr(settings, "text_config", None), **trust)
        if family.reads_padding:
            tokenizer.model_max_length = settings.text_config.max_position_embeddings
        if with_weights:
            network = load_network(kind, name, settings)
        else:
            network = kind._from_config(settings, dtype=torch.float32)
    return TransformersModel(network, processor, tokenizer)


def load_network(kind: Any, name: str, settings: Any, *, optional: tuple[str, ...] = ()) -> Any:
    """With all of its weights, except perhaps those whose names start with `optional`."""
    network, report = kind.from_pretrained(
        name,
        config=settings,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        trust_remote_code=False,
    )
    missing = [x for x in report["missing_keys"] if not x.startswith(optional)]
    if wrong := sorted(missing + [x[0] for x in report["mismatched_keys"]]):
        raise UserError(
            f"the weights of {name} do not fit its config.json: {len(wrong)} are missing or of "
            f"another shape, first {wrong[0]}. Save the whole model again."
        )
    return network


def load_tokenizer(name: str, text_config: Any, *, trust_remote_code: bool) -> Any:
    """One that pads on the right, and cuts a text to what the tower can read."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, trust_remote_code=trust_remote_code, padding_side="right"
    )
    # Without its files, transformers makes a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{name} has no tokenizer files. Save the model's processor beside it.")
    if positions := getattr(text_config, "max_position_embeddings", None):
        # RoBERTa and its kin count positions from just after the padding token's id.
        is_roberta = text_config.model_type.endswith(("roberta", "camembert", "mpnet"))
        skipped = 2 if is_roberta or text_config.model_type == "clap_text_model" else 0
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions - skipped)
    return tokenizer


def _vit_width(network: Any) -> int | None:
    if (trunk := getattr(network.vision_model, "timm_model", None)) is not None:
        return layers.timm_vit_width(trunk)
    return network.config.vision_config.hidden_size
