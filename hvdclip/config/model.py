"""Which model to build, and where and how it computes."""

from __future__ import annotations

import re
from dataclasses import dataclass

from hvdclip.config.fields import REQUIRED, flag
from hvdclip.config.weights import WeightChoices
from hvdclip.errors import UserError

PRESETS = ("tiny", "tiny-audio")
FORCED_SIZES = ("force_image_size", "force_context_length")
FAST_PATH_HELP = (
    "Run open_clip's transformer towers with a faster forward pass that gives the same vectors."
)


_PRECISIONS = ["fp32", "amp", "amp_bf16", "fp64"]
_PRECISION_HELP = (
    "The numerical precision: amp is mixed precision in float16 with loss scaling, amp_bf16 is "
    "mixed precision in bfloat16, and fp64 is for checking results."
)
_KINDS = (
    "an open_clip name, hf-hub:NAME, local-dir:FOLDER, hf:NAME_OR_FOLDER, timm:NAME+hf:NAME, a run "
    "folder, tiny or tiny-audio"
)


@dataclass(frozen=True, kw_only=True)
class _ModelName:
    model: str = flag(
        REQUIRED,
        f"The model: {_KINDS}. Training also takes your own as package.module:name, and embed a "
        "single tower such as timm:NAME.",
        trajectory=True,
        place="source",
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How a model is built, whichever it is."""

    pretrained: str | None = flag(
        None,
        "The weights to load into the model, as an open_clip tag or a file.",
        unset="none",
        trajectory=True,
    )
    trust_remote_code: bool = flag(False, "Allow Python code that comes with a model to run.")
    pooling: str | None = flag(
        None,
        "How a text encoder, or a single tower from transformers, pools its tokens into a vector.",
        choices=["mean", "cls", "last"],
        unset="the model's own, else mean, or last for a decoder",
        trajectory=True,
    )
    query_prompt: str | None = flag(
        None,
        "The prompt that a text encoder puts before a query (the anchor).",
        unset="the model's own",
        trajectory=True,
    )
    document_prompt: str | None = flag(
        None,
        "The prompt that a text encoder puts before a document (a positive or a negative).",
        unset="the model's own",
        trajectory=True,
    )
    max_length: int | None = flag(
        None,
        "The most tokens of a text that a text encoder reads.",
        unset="the model's own",
        minimum=4,
        maximum=10**9,
        trajectory=True,
    )
    force_image_size: int | None = flag(
        None,
        "Read images at this size, with the position embeddings interpolated to fit.",
        unset="the model's own",
        minimum=1,
        maximum=16384,
        trajectory=True,
    )
    force_context_length: int | None = flag(
        None,
        "Read this many tokens of a caption, with the position embeddings interpolated to fit.",
        unset="the model's own",
        minimum=2,
        maximum=10**6,
        trajectory=True,
    )
    fast_path: bool = flag(True, FAST_PATH_HELP)

    def of(self, model: str) -> ModelConfig:
        return ModelConfig(model=model, **vars(self))


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelOptions, _ModelName):
    """The order of the bases puts --model first in the help."""


@dataclass(frozen=True, kw_only=True)
class ModelsConfig:
    """The models that one job evaluates."""

    model: tuple[str, ...] = flag(
        (),
        f"One or more models: {_KINDS}. A probe also takes a single tower, such as timm:NAME.",
        unset="none, for saved features or a suite whose entries name their models",
        place="source",
    )
    checkpoints: tuple[str, ...] = flag(
        (),
        "The checkpoints to evaluate of each run folder in --model: all, best, last, or steps, "
        "where 0 is the start.",
        unset="the last",
    )
    weights: WeightChoices
    options: ModelOptions

    def __post_init__(self) -> None:
        for word in self.checkpoints:
            if word != "all" and not names_a_checkpoint(word):
                raise UserError(
                    f"--checkpoints has {word[:50]!r}, but needs all, best, last or steps such as "
                    "1000 2000."
                )


def names_a_checkpoint(word: str) -> bool:
    return bool(re.fullmatch(r"best|last|[0-9]{1,18}", word))


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    """What training does to the towers."""

    lock_image: bool = flag(False, "Freeze the image or audio tower.", trajectory=True)
    lock_image_unlocked_groups: int = flag(
        0,
        "With --lock-image, leave this many top layer groups of the image tower trainable.",
        minimum=0,
        trajectory=True,
    )
    lock_image_freeze_bn_stats: bool = flag(
        False,
        "With --lock-image, also freeze the image tower's batch-norm statistics.",
        trajectory=True,
    )
    lock_text: bool = flag(False, "Freeze the text tower.", trajectory=True)
    lock_text_unlocked_layers: int = flag(
        0,
        "With --lock-text, leave this many top layers of the text tower trainable.",
        minimum=0,
        trajectory=True,
    )
    grad_checkpointing: bool = flag(
        False, "Recompute activations in the backward pass to save memory."
    )
    torchcompile: bool = flag(False, "Compile the towers with torch.compile.")


@dataclass(frozen=True, kw_only=True)
class _Device:
    device: str = flag(
        "auto",
        "The device: auto, cpu, cuda or cuda:N. With auto, each worker takes a GPU if present.",
    )


@dataclass(frozen=True, kw_only=True)
class ComputeConfig(_Device):
    precision: str = flag("fp32", _PRECISION_HELP, choices=_PRECISIONS)


@dataclass(frozen=True, kw_only=True)
class TrainComputeConfig(_Device):
    precision: str | None = flag(
        None,
        _PRECISION_HELP,
        choices=_PRECISIONS,
        unset="amp_bf16 on a GPU that has bfloat16, else fp32",
        trajectory=True,
    )
    tf32: bool = flag(
        True,
        "On a GPU, run float32 matrix products and the loss on tensor cores, which round their "
        "inputs to ten bits and sum in float32.",
        trajectory=True,
    )


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """How a model that is not being trained turns data into features."""

    compute: ComputeConfig
    batch_size: int = flag(64, "The most samples that a worker encodes at once.", minimum=1)
    feature_cache_gb: float = flag(
        20.0, "The most disk space for cached features, in GB; 0 turns the cache off.", minimum=0
    )
