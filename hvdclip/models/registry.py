"""Builds the model that `--model` names.

A kind of model is one entry of `_KINDS` and one module here, which has

    build(name, config, loss)               from a name or a folder, without its `hf:`
    restore(folder, weights, config, loss)  from what `save_architecture` wrote, and a safetensors

`loss.siglip` asks either for a `logit_bias`, and `loss.mlp_loss` for heads and a `logit_scale_t`.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import torch

from hvdclip.config.loss import LossConfig
from hvdclip.config.model import PRESETS, ModelConfig
from hvdclip.errors import UserError
from hvdclip.losses.registry import configured_loss
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.loading import hub_file, hub_json
from hvdclip.models.remote_code import remote_code
from hvdclip.runs import checkpoints

_PRESETS = Path(__file__).with_name("presets")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")


@dataclass(frozen=True)
class _Kind:
    module: str
    model_types: tuple[str, ...] = ()
    """Those of transformers' config.json that it builds for `hf:`. Any other is a text encoder."""


# By `TwoTowerModel.library`.
_KINDS = {
    "open_clip": _Kind("open_clip.model"),
    "transformers": _Kind(
        "hf.model",
        ("clip", "siglip", "chinese_clip", "clap", "hvdclip_tiny_audio", "hvdclip_timm_text"),
    ),
    "sentence-transformers": _Kind("text.model"),
}


def build_model(
    config: ModelConfig, loss: LossConfig | None = None, *, seed: int = 0
) -> TwoTowerModel:
    """On the CPU, in float32. Fresh weights come from `seed`, and `loss` adds what it learns."""
    with torch.random.fork_rng(devices=[]), remote_code(trusted=config.trust_remote_code):
        torch.default_generator.manual_seed(seed)
        model = _build(config, _with_needs(loss or LossConfig()))
    for name in ("pooling", "query_prompt", "document_prompt", "max_length"):
        if getattr(config, name) is not None and model.a.modality != "text":
            raise UserError(f"--{name.replace('_', '-')} is for text encoders. Leave it out.")
    return model


def _build(config: ModelConfig, loss: LossConfig) -> TwoTowerModel:
    name = str(_PRESETS / config.model) if config.model in PRESETS else config.model
    if name.startswith("timm:"):
        pairs = importlib.import_module(f"{__package__}.hf.timm_pair")
        return pairs.build(name.removeprefix("timm:"), config, loss)
    if name.endswith(_WEIGHT_SUFFIXES) and Path(name).is_file():
        raise UserError(
            f"--model {name} is a file of weights. Name its architecture, as in "
            f"--model ViT-B-32 --pretrained {name}."
        )
    if name.startswith("hf:"):
        name = name.removeprefix("hf:")
        return _module(_library_of(name)).build(name, config, loss)
    if not Path(name).is_dir():
        return _module("open_clip").build(name, config, loss)
    if (Path(name) / "open_clip_config.json").exists():
        return _module("open_clip").build(f"local-dir:{name}", config, loss)
    if not _is_run(name):
        return _module(_library_of(name)).build(name, config, loss)
    if config.pretrained:
        raise UserError(f"--model {name} has its own weights. Leave out --pretrained.")
    path, facts = checkpoints.find(Path(name), weights_only=True)
    if facts["library"] not in _KINDS:
        raise UserError(f"{path} holds a {facts['library']} model. Upgrade hvdclip to read it.")
    stored = path / checkpoints.ARCHITECTURE, path / checkpoints.WEIGHTS
    return _module(facts["library"]).restore(*stored, config, loss)


def checkpoint_of(name: str) -> Path | None:
    """The checkpoint that `--model` means, if it names a run or a checkpoint."""
    return checkpoints.find(Path(name), weights_only=True)[0] if _is_run(name) else None


def _is_run(name: str) -> bool:
    marks = ("open_clip_config.json", "config.json", "modules.json")
    is_folder = name not in PRESETS and Path(name).is_dir()
    return is_folder and not any(Path(name, mark).exists() for mark in marks)


def _with_needs(loss: LossConfig) -> LossConfig:
    """With `siglip` and `mlp_loss` saying what the loss needs of a model, whatever its name."""
    if loss.loss is None and not loss.siglip:
        return replace(loss, mlp_loss=bool(loss.options().get("mlp_loss")), loss_options=())
    needs = configured_loss(loss).takes.required
    return LossConfig(
        loss="clip" if "logit_scale" in needs and "logit_bias" not in needs else None,
        siglip="logit_bias" in needs,
        mlp_loss="a_mlp" in needs or "b_mlp" in needs,
    )


def _library_of(name: str) -> str:
    content = hub_json(name, "config.json")
    for library, kind in _KINDS.items():
        if content.get("model_type") in kind.model_types:
            return library
    if "vision_config" in content or "audio_config" in content:
        raise UserError(
            f"hf:{name} is a {content.get('model_type')} model, which is unsupported. Use a CLIP, "
            "SigLIP, Chinese-CLIP or CLAP, or a text encoder."
        )
    if not content and hub_file(name, "open_clip_config.json"):
        scheme = "local-dir" if Path(name).is_dir() else "hf-hub"
        raise UserError(f"hf:{name} is in open_clip's layout. Use --model {scheme}:{name}.")
    return "sentence-transformers"


def _module(library: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_KINDS[library].module}")
