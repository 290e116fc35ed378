"""transformers' vision and audio encoders, and the encoder of a speech recogniser."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError
from hvdclip.models.base import Tower
from hvdclip.models.hf.model import load_network
from hvdclip.models.loading import explaining, quiet_transformers
from hvdclip.models.loss_needs import LossNeeds
from hvdclip.models.single_tower.audio import BackboneAudioTower, clip_transform
from hvdclip.models.single_tower.hf_images import ProcessorPreprocessing
from hvdclip.models.single_tower.images import BackboneImageTower, trial_images
from hvdclip.models.single_tower.model import SingleTowerModel, load_backbone_weights

_OWN = "pooler_output"
# Weights that checkpoints often lack, and that the features do not depend on.
_UNUSED = ("pooler.dense.", "masked_spec_embed", "embeddings.mask_token")


def build(name: str, config: ModelConfig, needs: LossNeeds) -> SingleTowerModel:
    with quiet_transformers(), explaining(f"cannot build {name}"):
        network = _load(name, config)
        tower: Tower
        if network.main_input_name == "pixel_values":
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=config.trust_remote_code
            )
            preprocessing = ProcessorPreprocessing(processor)
            pooling = _choose_pooling(network, preprocessing.whole(trial_images()[0]), config)
            tower = BackboneImageTower(network, preprocessing, _pooler(pooling), pooling)
        else:
            processor = transformers.AutoFeatureExtractor.from_pretrained(
                name, trust_remote_code=config.trust_remote_code
            )
            transform = clip_transform(network, processor)
            noise = np.random.default_rng(0).normal(0, 0.1, transform.rate)
            trial = torch.from_numpy(transform.transform(noise, transform.rate, None))
            pooling = _choose_pooling(network, trial, config)
            tower = BackboneAudioTower(network, processor, _pooler(pooling), pooling)
    settings = {k: x for k, x in network.config.to_dict().items() if k != "_name_or_path"}
    architecture = {"model": settings, "processor": processor.to_dict()}
    return SingleTowerModel(f"hf:{name}", network, tower, architecture)


def _load(name: str, config: ModelConfig) -> Any:
    settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if hasattr(settings, "mask_ratio"):  # MAE hides patches at random, also in eval mode.
        settings.mask_ratio = 0.0
    if config.pretrained:
        network = transformers.AutoModel.from_config(settings, dtype=torch.float32)
    else:
        unused = (*_UNUSED, "decoder.") if settings.is_encoder_decoder else _UNUSED
        network = load_network(transformers.AutoModel, name, settings, optional=unused)
    if settings.is_encoder_decoder:
        network = network.get_encoder()
    # ViT's pooler is a dense layer that its classifier skips, and that is seldom trained.
    if isinstance(getattr(getattr(network, "pooler", None), "dense", None), nn.Linear):
        network.pooler = None
    # What a checkpoint lacks is left as the allocator found it, and would differ among workers.
    for weight_name, weight in network.named_parameters():
        if weight_name.startswith(_UNUSED):
            weight.data.zero_()
    if config.pretrained:
        load_backbone_weights(network, config.pretrained, ignored=["pooler", "classifier"])
    return network.eval()


def _choose_pooling(network: Any, trial: Tensor, config: ModelConfig) -> str:
    has_cls = any(name.endswith(("cls_token", "class_embedding")) for name in network.state_dict())
    if config.pooling == "last" or (config.pooling == "cls" and not has_cls):
        choices = "mean or cls" if has_cls else "mean, since it has no class token"
        raise UserError(f"--pooling {config.pooling} does not suit {config.model}. Use {choices}.")
    if network.config.model_type == "whisper":  # A trial would encode 30 seconds on the CPU.
        return "mean"
    with torch.no_grad():
        output = network(**{network.main_input_name: trial[None]})
    is_pooled = getattr(output, _OWN, None) is not None
    pooling = config.pooling or (_OWN if is_pooled else "cls" if has_cls else "mean")
    _vectors(output, pooling)
    return pooling


def _pooler(pooling: str) -> Any:
    return functools.partial(_pool, pooling=pooling)


def _pool(network: Any, inputs: Tensor, pooling: str) -> Tensor:
    return _vectors(network(**{network.main_input_name: inputs}), pooling)


def _vectors(output: Any, pooling: str) -> Tensor:
    if pooling == _OWN:
        return output.pooler_output.flatten(1)
    states = output.last_hidden_state
    if states.ndim == 4:  # A convolutional network's [rows, channels, h, w].
        return states.mean((2, 3))
    return states[:, 0] if pooling == "cls" else states.mean(1)
