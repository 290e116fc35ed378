"""A transformers text encoder, or a sentence-transformers folder, as both towers."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save

from hvdclip.config.model import ModelConfig, TowerConfig
from hvdclip.errors import UserError
from hvdclip.models import layers
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.compiling import compile_tower
from hvdclip.models.loading import explaining, hub_file, hub_json, quiet_transformers, read_weights
from hvdclip.models.loss_needs import LossNeeds
from hvdclip.models.text.recipe import Dense, TextRecipe, dense_path, missing_prompts, read_recipe
from hvdclip.models.text.tower import EncoderTower

_LOSS_PARAMETERS = ("logit_scale", "logit_bias")
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_USUAL_LENGTH = 512


class TextModel(TwoTowerModel):
    """`network` is transformers' own model, with `dense_layers` and the loss's parameters added."""

    library = "sentence-transformers"
    default_loss = "infonce"
    fine_tuning_lr = 5e-5
    network: Any
    a: EncoderTower
    b: EncoderTower

    def __init__(self, network: Any, tokenizer: Any, recipe: TextRecipe) -> None:
        self.network, self.tokenizer, self.recipe = network, tokenizer, recipe
        self.a = EncoderTower(network, tokenizer, recipe, recipe.query_prompt)
        self.b = EncoderTower(network, tokenizer, recipe, recipe.document_prompt)

    def loss_parameters(self) -> dict[str, nn.Parameter]:
        return {x: getattr(self.network, x) for x in _LOSS_PARAMETERS if hasattr(self.network, x)}

    def with_prompts(self, query: str | None, document: str | None) -> TextModel:
        other = copy.copy(self)
        other.a, other.b = (
            tower if x is None else EncoderTower(self.network, self.tokenizer, self.recipe, x)
            for tower, x in ((self.a, query), (self.b, document))
        )
        other.a.forward, other.b.forward = self.a.forward, self.b.forward
        return other

    def tower_layers(self) -> tuple[list[layers.Layer], list[layers.Layer]]:
        return [], layers.layers_of(self._encoder(), self.network.dense_layers.parameters())

    def _encoder(self) -> nn.Module:
        # Its own pooler is never used, and must not count as a layer.
        below = [x for name, x in self.network.named_children() if name != "pooler"]
        return nn.Sequential(*(x for x in below if x is not self.network.dense_layers))

    def configure_training(self, config: TowerConfig) -> None:
        if config.lock_image:
            raise UserError("a text encoder has no image tower. Leave out --lock-image.")
        if config.lock_text:
            layers.lock(layers.layers_of(self._encoder(), []), config.lock_text_unlocked_layers)
        if config.grad_checkpointing:
            layers.recompute_in_backward(self.network)
        if config.torchcompile:
            self.a.forward = self.b.forward = compile_tower(self.network)

    def save_architecture(self, folder: Path) -> None:
        """A sentence-transformers folder, but for the weights."""
        if self.network.is_remote_code():
            custom_object_save(self.network, folder, config=self.network.config)
        self.network.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.recipe.write(folder, self.network.config.hidden_size)

    def save_pretrained(self, folder: Path) -> None:
        """A whole sentence-transformers folder, whose top is also a transformers folder."""
        ours = (*_LOSS_PARAMETERS, "dense_layers.")
        state = {k: x for k, x in self.network.state_dict().items() if not k.startswith(ours)}
        with quiet_transformers():
            self.network.save_pretrained(folder, state_dict=state)
        self.save_architecture(folder)
        for number, layer in enumerate(self.network.dense_layers):
            save_file(layer.state_dict(), folder / dense_path(number) / "model.safetensors")


def build(name: str, config: ModelConfig, needs: LossNeeds) -> TextModel:
    model = _build(name, config.pretrained, config, needs)
    model.notes = missing_prompts(name, model.recipe, config)
    return model


def restore(folder: Path, weights: Path, config: ModelConfig, needs: LossNeeds) -> TextModel:
    return _build(str(folder), str(weights), config, needs)


def _build(name: str, weights: str | None, config: ModelConfig, needs: LossNeeds) -> TextModel:
    with quiet_transformers(), explaining(f"cannot build hf:{name}"):
        recipe = read_recipe(name).with_flags(config)
        source = {"subfolder": recipe.encoder_path, "trust_remote_code": config.trust_remote_code}
        network = _load_encoder(name, source, with_weights=weights is None)
        tokenizer = _load_tokenizer(name, source, network)
        recipe = _completed(recipe, network, tokenizer, name)
        network.dense_layers = nn.Sequential(*map(_dense_layer, recipe.dense))
    _add_loss_parameters(network, needs)
    with explaining(f"cannot load {weights or 'the Dense layers'} into hf:{name}"):
        if weights is not None:
            _load_weights(network, read_weights(Path(weights)))
        else:
            for dense, layer in zip(recipe.dense, network.dense_layers, strict=True):
                layer.load_state_dict(_dense_weights(name, dense.path))
    return TextModel(network, tokenizer, recipe)


def _load_encoder(name: str, source: dict[str, Any], *, with_weights: bool) -> Any:
    declared = hub_json(name, str(Path(source["subfolder"], "config.json")))
    # Where transformers knows the model's type, it would silently run its own code instead.
    if "AutoModel" in declared.get("auto_map", ()) and not source["trust_remote_code"]:
        raise UserError(f"hf:{name} has its own Python code. To run it, pass --trust-remote-code.")
    config = transformers.AutoConfig.from_pretrained(name, **source)
    # T5's encoder stands alone. Its saved config no longer says that it had a decoder.
    has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    auto = transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel
    if config.is_encoder_decoder and not has_encoder:
        raise ValueError(f"{config.model_type} is an encoder with a decoder, which is unsupported")
    options = {"dtype": torch.float32, "trust_remote_code": source["trust_remote_code"]}
    if with_weights:
        network, report = auto.from_pretrained(
            name, config=config, output_loading_info=True, **source | options
        )
        if missing := sorted(x for x in report["missing_keys"] if "pooler" not in x):
            raise ValueError(f"its weights lack {missing[0]} and {len(missing) - 1} more")
    else:
        network = auto.from_config(config, **options)
    if network.main_input_name != "input_ids" or hasattr(config, "vision_config"):
        raise ValueError(f"{config.model_type} is neither a text encoder nor a known two-tower")
    if hasattr(network.config, "use_cache"):
        network.config.use_cache = False
    return network


def _load_tokenizer(name: str, source: dict[str, Any], network: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
    # Without its files, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    if len(tokenizer) > (known := network.get_input_embeddings().num_embeddings):
        raise ValueError(f"its tokenizer has {len(tokenizer)} tokens, but its encoder {known}")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    tokenizer.padding_side = "right"
    return tokenizer


def _completed(recipe: TextRecipe, network: Any, tokenizer: Any, name: str) -> TextRecipe:
    """With a pooling and a length, where neither the folder nor a flag gave one."""
    positions = getattr(network.config, "max_position_embeddings", None) or -1
    table = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa counts its positions from there.
    if 0 < positions < (recipe.max_length or 0):
        raise UserError(f"hf:{name} reads at most {positions} tokens. Give a lower --max-length.")
    length = min(tokenizer.model_max_length, positions if positions > 0 else _USUAL_LENGTH)
    is_decoder = any(getattr(x, "is_causal", False) is True for x in network.modules())
    pooling = recipe.pooling or ("lasttoken" if is_decoder else "mean",)
    if recipe.dense and recipe.dense[0].in_features != len(pooling) * network.config.hidden_size:
        raise UserError(f"the Dense layer of hf:{name} fits another pooling. Leave out --pooling.")
    return replace(recipe, pooling=pooling, max_length=recipe.max_length or length)


def _dense_layer(dense: Dense) -> nn.Module:
    # The file names a class by its import path, which is never imported.
    package, _, activation = dense.activation_function.rpartition(".")
    if not package.startswith("torch.nn") or activation not in _ACTIVATIONS:
        raise ValueError(f"its activation {dense.activation_function} is none of {_ACTIVATIONS}")
    layer = nn.Sequential()
    layer.add_module("linear", nn.Linear(dense.in_features, dense.out_features, dense.bias))
    layer.add_module("activation", getattr(nn, activation)())
    return layer


def _dense_weights(name: str, path: str) -> dict[str, Tensor]:
    for spelling in ("model.safetensors", "pytorch_model.bin"):
        if file := hub_file(name, f"{path}/{spelling}"):
            return read_weights(file)
    raise ValueError(f"{path} holds no weights")


def _add_loss_parameters(network: Any, needs: LossNeeds) -> None:
    if needs.scale or needs.bias:
        network.logit_scale = nn.Parameter(torch.tensor(math.log(10 if needs.bias else 1 / 0.07)))
    if needs.bias:
        network.logit_bias = nn.Parameter(torch.tensor(-10.0))


def _load_weights(network: Any, state: dict[str, Tensor]) -> None:
    """The loss's parameters are those of the file, and fresh ones where it has none."""
    for name in _LOSS_PARAMETERS:
        if name in state:
            setattr(network, name, nn.Parameter(torch.zeros(())))
        elif hasattr(network, name):
            state[name] = getattr(network, name)
    network.load_state_dict(state)
