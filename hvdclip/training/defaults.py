"""The defaults that a run began with, which it keeps whatever a later release makes of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hvdclip.config.parsing import flags_of
from hvdclip.config.training import TrainConfig

# Those of a run that recorded none, and those by which every run gets its default name. Change
# none. Add each new flag that shapes the weights, with the value that acts as if it did not exist.
FIRST_DEFAULTS: dict[str, Any] = {
    "pretrained": None,
    "pooling": None,
    "query_prompt": None,
    "document_prompt": None,
    "max_length": None,
    "force_image_size": None,
    "force_context_length": None,
    "train_num_samples": None,
    "train_data_upsampling_factors": None,
    "single_source_batches": False,
    "source_losses": None,
    "source_query_prompts": None,
    "source_document_prompts": None,
    "shuffle_block": None,
    "aug_cfg": [],
    "image_resize": "pillow",
    "modality": None,
    "frames": 8,
    "global_batch_size": None,
    "batch_size": 64,
    "accum_freq": 1,
    "fixed_micro_batches": False,
    "bitwise": False,
    "seed": 0,
    "warmup": 0.1,
    "lr_scheduler": "cosine",
    "lr_cycles": 0.5,
    "epochs_cooldown": None,
    "lr_cooldown_end": 0.0,
    "lr_cooldown_power": 1.0,
    "optimizer": None,
    "lr": None,
    "beta1": 0.9,
    "beta2": None,
    "eps": None,
    "wd": 0.2,
    "grad_clip_norm": None,
    "fp16_allreduce": False,
    "loss": None,
    "loss_options": [],
    "siglip": False,
    "mlp_loss": False,
    "kappa": 0.0,
    "hard_negatives": None,
    "mask_duplicates": False,
    "matryoshka_dims": [],
    "distill_model": None,
    "distill_pretrained": None,
    "distill_weight": 1.0,
    "coca_caption_loss_weight": 2.0,
    "coca_contrastive_loss_weight": 1.0,
    "lock_image": False,
    "lock_image_unlocked_groups": 0,
    "lock_image_freeze_bn_stats": False,
    "lock_text": False,
    "lock_text_unlocked_layers": 0,
    "image_lr_factor": 1.0,
    "text_lr_factor": 1.0,
    "image_layer_decay": 1.0,
    "text_layer_decay": 1.0,
    "lora_rank": None,
    "lora_alpha": None,
    "lora_train_fully": [],
    "ema_decay": None,
    "precision": "fp32",
    "tf32": False,
}

# What None stood for in those runs, by the architecture.
FIRST_PRESETS = {"lr": (5e-4, 4e-4), "beta2": (0.98, 0.999), "eps": (1e-6, 1e-8)}

# Among a run's defaults, the one that is no flag but an option of its loss.
TEMPERATURE = "temperature"


def current_defaults() -> dict[str, Any]:
    defaults = {x.name: x.default for x in flags_of(TrainConfig) if x.name in FIRST_DEFAULTS}
    return {name: list(x) if isinstance(x, tuple) else x for name, x in defaults.items()}


def defaults_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    settings = identity["settings"]
    presets = {x: settings[x] for x, usual in FIRST_PRESETS.items() if settings.get(x) in usual}
    return FIRST_DEFAULTS | identity.get("defaults", presets)
