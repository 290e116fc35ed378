"""Builds the model that `--model` names.

A model library is one line of `_LIBRARIES` and one module here, which has

    build(name, config, needs)               from a name or a folder, without its prefix
    restore(folder, weights, config, needs)  from what `save_architecture` wrote, and a safetensors

`needs` says what the model must learn for the loss. A module is imported only when it is used.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from hvdclip.config.loss import LossConfig
from hvdclip.config.model import PRESETS, ModelConfig
from hvdclip.config.plugins import names_plugin
from hvdclip.data.modalities.registry import find_modality
from hvdclip.errors import UserError
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.loading import explaining, hub_file, hub_json
from hvdclip.models.loss_needs import LossNeeds
from hvdclip.models.remote_code import remote_code
from hvdclip.models.sizes import refuse_forced_sizes
from hvdclip.runs import checkpoints

_PRESETS = Path(__file__).with_name("presets")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")


@dataclass(frozen=True)
class _Library:
    module: str
    model_types: tuple[str, ...] = ()
    """Those of transformers' config.json that it builds for `hf:`. Any other is a text encoder."""


_TWO_TOWERS = ("clip", "siglip", "chinese_clip", "clap", "hvdclip_tiny_audio", "hvdclip_timm_text")
# By `TwoTowerModel.library`, which checkpoints store. A timm pair is stored as transformers'.
_LIBRARIES = {
    "open_clip": _Library("open_clip.model"),
    "transformers": _Library("hf.model", model_types=_TWO_TOWERS),
    "timm": _Library("hf.timm_pair"),
    "sentence-transformers": _Library("text.model"),
}
# These cannot be trained with a loss on pairs, so no checkpoint names them.
_TIMM_BACKBONE, _HF_BACKBONE = "single_tower.timm_backbone", "single_tower.hf_backbone"
_MEDIA_INPUTS = ("pixel_values", "input_values", "input_features")
_NOT_REBUILT = {
    "torch": "holds a module that only your own code can build. Load its model.safetensors into "
    "that module with load_state_dict.",
    "probe": "is the checkpoint of a probe's fine-tuning. Give the model that was probed.",
}


def build_model(
    config: ModelConfig, loss: LossConfig | None = None, *, seed: int = 0, average: bool = False
) -> TwoTowerModel:
    """On the CPU, in float32. Fresh weights come from `seed`, and `loss` adds what it learns.

    With `average`, a checkpoint gives the moving average of its weights.
    """
    if average and not is_run(config.model):
        raise UserError(f"--ema needs a run or a checkpoint, not {config.model}. Leave it out.")
    with torch.random.fork_rng(devices=[]), remote_code(trusted=config.trust_remote_code):
        torch.default_generator.manual_seed(seed)
        model = _build(config, LossNeeds.from_config(loss or LossConfig()), average)
    for name in ("pooling", "query_prompt", "document_prompt", "max_length"):
        is_taken = name == "pooling" and not model.has_text_tower
        is_taken = is_taken or find_modality(model.a.modality).is_text
        if getattr(config, name) is not None and not is_taken:
            others = " and transformers' single towers" * (name == "pooling")
            flag = name.replace("_", "-")
            raise UserError(f"--{flag} is for text encoders{others}. Leave it out.")
    if model.library not in ("open_clip", "transformers"):
        refuse_forced_sizes(config)
    return model


def _build(config: ModelConfig, needs: LossNeeds, average: bool) -> TwoTowerModel:
    name = str(_PRESETS / config.model) if config.model in PRESETS else config.model
    if name.startswith("timm:"):
        builder = _module("timm") if "+hf:" in name else _import(_TIMM_BACKBONE)
        return builder.build(name.removeprefix("timm:"), config, needs)
    if names_plugin(name):
        raise UserError(f"--model {name} is a module of your own, which only training takes.")
    if name.endswith(_WEIGHT_SUFFIXES) and Path(name).is_file():
        raise UserError(
            f"--model {name} is a file of weights. Name its architecture, as in "
            f"--model ViT-B-32 --pretrained {name}."
        )
    if name.startswith("hf:"):
        return _build_from_hub(name.removeprefix("hf:"), config, needs)
    if not Path(name).is_dir():
        return _module("open_clip").build(name, config, needs)
    if (Path(name) / "open_clip_config.json").exists():
        return _module("open_clip").build(f"local-dir:{name}", config, needs)
    if _is_onnx_export(name):
        raise UserError(f"{name} is an ONNX export. Give the run or the model that it came from.")
    if not is_run(name):
        return _build_from_hub(name, config, needs)
    if config.pretrained:
        raise UserError(f"--model {name} has its own weights. Leave out --pretrained.")
    path, manifest = checkpoints.find(Path(name), weights_only=True)
    if manifest["library"] in _NOT_REBUILT:
        raise UserError(f"{path} {_NOT_REBUILT[manifest['library']]}")
    if manifest["library"] not in _LIBRARIES:
        raise UserError(f"{path} holds a {manifest['library']} model. Upgrade hvdclip to read it.")
    weights = checkpoints.AVERAGE if average else checkpoints.WEIGHTS
    if weights not in manifest["checksums"]:
        raise UserError(
            f"{path} holds no averaged weights. Leave out --ema, or train with --ema-decay."
        )
    stored = path / checkpoints.ARCHITECTURE, path / weights
    return _module(manifest["library"]).restore(*stored, config, needs)


def checkpoint_of(name: str) -> Path | None:
    """The checkpoint that `--model` means, if it names a run or a checkpoint."""
    return checkpoints.find(Path(name), weights_only=True)[0] if is_run(name) else None


def is_run(name: str) -> bool:
    marks = ("open_clip_config.json", "config.json", "modules.json")
    is_folder = name not in PRESETS and Path(name).is_dir()
    return is_folder and not (any(Path(name, x).exists() for x in marks) or _is_onnx_export(name))


def _is_onnx_export(name: str) -> bool:
    return Path(name, "preprocessing").is_dir() and any(Path(name).glob("*.onnx"))


def _build_from_hub(name: str, config: ModelConfig, needs: LossNeeds) -> TwoTowerModel:
    content = hub_json(name, "config.json")
    if "pretrained_cfg" in content and "architecture" in content:
        scheme = "local-dir" if Path(name).is_dir() else "hf-hub"
        return _import(_TIMM_BACKBONE).build(f"{scheme}:{name}", config, needs)
    return _builder_of(name, content).build(name, config, needs)


def _builder_of(name: str, content: dict[str, Any]) -> ModuleType:
    for library, entry in _LIBRARIES.items():
        if content.get("model_type") in entry.model_types:
            return _module(library)
    if "vision_config" in content or "audio_config" in content:
        raise UserError(
            f"hf:{name} is a {content.get('model_type')} model, which is unsupported. Use a CLIP, "
            "SigLIP, Chinese-CLIP or CLAP, or an encoder of texts, images or audio alone."
        )
    if not content and hub_file(name, "open_clip_config.json"):
        scheme = "local-dir" if Path(name).is_dir() else "hf-hub"
        raise UserError(f"hf:{name} is in open_clip's layout. Use --model {scheme}:{name}.")
    reads_media = _main_input(content.get("model_type")) in _MEDIA_INPUTS
    return _import(_HF_BACKBONE) if reads_media else _module("sentence-transformers")


def _main_input(model_type: Any) -> str | None:
    import transformers

    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        return None
    with explaining(f"cannot build a {model_type} model"):
        network = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[model_type], None)
        return getattr(network, "main_input_name", None)


def _module(library: str) -> ModuleType:
    return _import(_LIBRARIES[library].module)


def _import(module: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{module}")
