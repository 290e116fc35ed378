"""open_clip's two-tower models."""

from __future__ import annotations

import json
import logging
import math
from pathlib import Path
from typing import Any

import open_clip
from open_clip.transformer import VisionTransformer
from torch import nn

from hvdclip.config.model import PRESETS, ModelConfig, TowerConfig
from hvdclip.errors import UserError, unknown_name
from hvdclip.models.base import FINE_TUNING_LR, TwoTowerModel
from hvdclip.models.layers import Layer, timm_vit_width
from hvdclip.models.loading import explaining
from hvdclip.models.loss_needs import LossNeeds
from hvdclip.models.open_clip.coca import CaptionDecoder
from hvdclip.models.open_clip.fast_path.paths import text_module
from hvdclip.models.open_clip.private import plain_text_layer_groups
from hvdclip.models.open_clip.sizes import ForcedSizes
from hvdclip.models.open_clip.towers import ImageTower, TextTower

_CONFIG = "open_clip_config.json"
# open_clip names a transformers text tower, and looks its config up whenever it builds the model.
# A copy in this subfolder keeps a checkpoint or an export usable when the original has gone.
TEXT_TOWER = "text_tower"


class OpenClipModel(TwoTowerModel):
    library = "open_clip"
    network: Any
    a: ImageTower
    b: TextTower

    def __init__(
        self, network: nn.Module, tokenizer: Any, model_cfg: dict[str, Any], *, fast_path: bool
    ) -> None:
        self.network = network
        self.model_cfg = model_cfg
        self.a = ImageTower(network, fast_path=fast_path)
        self.b = TextTower(network, tokenizer, fast_path=fast_path)
        self.decoder = CaptionDecoder(network, tokenizer) if CaptionDecoder.fits(network) else None
        self.vit_width = _vit_width(self.network.visual)

    def loss_parameters(self) -> dict[str, nn.Parameter]:
        found = {name: getattr(self.network, name, None) for name in ("logit_scale", "logit_bias")}
        return {name: parameter for name, parameter in found.items() if parameter is not None}

    def tower_layers(self) -> tuple[list[Layer], list[Layer]]:
        text = text_module(self.network)
        groups = plain_text_layer_groups(text) if text is self.network else text.layer_groups()
        return _layers(self.network.visual.layer_groups()), _layers(groups)

    def configure_training(self, config: TowerConfig) -> None:
        if config.lock_image:
            self.network.visual.lock(
                config.lock_image_unlocked_groups, config.lock_image_freeze_bn_stats
            )
        if config.lock_text:
            lock = getattr(self.network, "lock_text_tower", None) or self.network.text.lock
            lock(config.lock_text_unlocked_layers)
        if config.grad_checkpointing:
            self.network.set_grad_checkpointing(True)
        if config.torchcompile:
            self.a.compile()
            self.b.compile()

    def save_architecture(self, folder: Path) -> None:
        content = {"model_cfg": self.model_cfg, "preprocess_cfg": self.a.preprocess_cfg}
        (folder / _CONFIG).write_text(json.dumps(content, indent=2))
        text_cfg = self.model_cfg.get("text_cfg", {})
        if text_cfg.get("hf_tokenizer_name"):
            self.b.tokenizer.save_pretrained(folder)
        if text_cfg.get("hf_model_name"):
            self.network.text.config.save_pretrained(folder / TEXT_TOWER)


def build(name: str, config: ModelConfig, needs: LossNeeds) -> OpenClipModel:
    return _build(name, config.pretrained, config, needs)


def restore(folder: Path, weights: Path, config: ModelConfig, needs: LossNeeds) -> OpenClipModel:
    return _build(f"local-dir:{folder}", str(weights), config, needs)


def _build(
    name: str, pretrained: str | None, config: ModelConfig, needs: LossNeeds
) -> OpenClipModel:
    # It warns of random weights where they are wanted, or about to be replaced.
    logging.getLogger("open_clip.factory").setLevel(logging.ERROR)
    model_cfg = _read_model_cfg(name)
    if "vision_cfg" not in model_cfg:
        raise UserError(f"open_clip's {name} has no image tower. Use an image-text model.")
    overrides = {}
    if needs.bias and model_cfg.get("init_logit_bias") is None:
        overrides = {"init_logit_scale": math.log(10), "init_logit_bias": -10.0}
    file = pretrained if pretrained and Path(pretrained).is_file() else None
    tag = None if file else pretrained
    if tag and (":" in name or not open_clip.get_pretrained_cfg(name.replace("/", "-"), tag)):
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "none"
        raise UserError(f"--pretrained {tag} is no file, nor a tag of this model (tags: {tags}).")
    with explaining(f"cannot build {name}"):
        sizes = ForcedSizes(model_cfg, config)
        options = overrides | sizes.options() | _locate_text_tower(name, model_cfg)
        network = open_clip.create_model(
            name, tag, load_weights=not file, pretrained_text=not pretrained, **options
        )
        tokenizer = open_clip.get_tokenizer(
            name if ":" in name else name.replace("/", "-"), context_length=sizes.length
        )
    if file:
        with explaining(f"cannot load {file} into {name}"):
            open_clip.load_checkpoint(network, file, weights_only=True)
    if not isinstance(network, open_clip.CLIP | open_clip.CustomTextCLIP | open_clip.CoCa):
        raise UserError(f"open_clip's {name} is not a two-tower model. Use a CLIP, SigLIP or CoCa.")
    sizes.finish(network, tokenizer)
    model = OpenClipModel(network, tokenizer, model_cfg | overrides, fast_path=config.fast_path)
    model.fine_tuning_lr = FINE_TUNING_LR if pretrained or _brings_weights(name) else None
    return model


def _brings_weights(name: str) -> bool:
    scheme, _, place = name.partition(":")
    files = (x for suffix in ("safetensors", "bin", "pth") for x in Path(place).glob(f"*.{suffix}"))
    return scheme == "hf-hub" or (scheme == "local-dir" and any(files))


def _layers(groups: list[tuple[str, list[nn.Module | nn.Parameter]]]) -> list[Layer]:
    return [
        [
            x
            for part in parts
            for x in (part.parameters() if isinstance(part, nn.Module) else [part])
        ]
        for _, parts in groups
    ]


def _locate_text_tower(name: str, model_cfg: dict[str, Any]) -> dict[str, Any]:
    """Makes a text tower's path absolute. Gives the override that builds it from a saved copy."""
    text_cfg = model_cfg.get("text_cfg", {})
    if not (source := text_cfg.get("hf_model_name")):
        return {}
    if Path(source).is_dir():
        text_cfg["hf_model_name"] = str(Path(source).absolute())
    saved = Path(name.removeprefix("local-dir:"), TEXT_TOWER)
    has_weights = any(saved.glob("*.safetensors"))  # The user's own tower, with its weights.
    if not name.startswith("local-dir:") or not saved.is_dir() or has_weights:
        return {}
    return {"text_cfg": text_cfg | {"hf_model_name": str(saved), "hf_model_pretrained": False}}


def _read_model_cfg(name: str) -> dict[str, Any]:
    scheme, _, place = name.partition(":")
    if scheme not in ("local-dir", "hf-hub"):
        if (found := open_clip.get_model_config(name.replace("/", "-"))) is not None:
            return found
        if "/" in name:
            raise UserError(
                f"--model {name} is no folder here. For a hub model use hf-hub:{name} if it is "
                f"open_clip's, and otherwise hf:{name}."
            )
        raise unknown_name("model", name, [*open_clip.list_models(), *PRESETS])
    with explaining(f"cannot read the {_CONFIG} of {name}"):
        if scheme == "hf-hub":
            return open_clip.get_model_config(name)
        return json.loads(Path(place, _CONFIG).read_bytes())["model_cfg"]


def _vit_width(visual: Any) -> int | None:
    if isinstance(visual, VisionTransformer):
        return visual.transformer.width
    return timm_vit_width(getattr(visual, "trunk", None))
