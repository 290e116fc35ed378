"""Settings of `hvdclip train`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hvdclip.config.data import ReadConfig, TrainDataConfig
from hvdclip.config.fields import MAX_FACTOR, MAX_SEED, flag
from hvdclip.config.fine_tuning import AverageConfig, LayerRateConfig, LoraConfig
from hvdclip.config.loss import LossConfig
from hvdclip.config.model import ModelConfig, TowerConfig, TrainComputeConfig
from hvdclip.config.validation import ValidationConfig
from hvdclip.errors import UserError


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    global_batch_size: int | None = flag(
        None,
        "The number of samples in one optimiser step, over all workers, fixed for the run.",
        unset="--batch-size × --accum-freq × the workers at the first start",
        minimum=1,
    )
    batch_size: int | Literal["auto"] = flag(
        64,
        "The micro-batch size: the most samples that a worker encodes at once, or auto for the "
        "largest that fits in memory.",
        minimum=1,
    )
    prefetch_mb: int = flag(
        1024,
        "The most host memory, in MB, for micro-batches that a worker has loaded ahead.",
        minimum=0,
        maximum=10**9,
    )
    accum_freq: int = flag(
        1,
        "The number of micro-batches for each worker in the default --global-batch-size.",
        minimum=1,
    )
    fixed_micro_batches: bool = flag(
        False,
        "Cut the global batch into the same micro-batches for any number of workers, so that "
        "dropout and batch norm do not depend on the number of workers.",
        trajectory=True,
    )
    bitwise: bool = flag(
        False,
        "Compute the same bits with any number of workers and through any fault, which also turns "
        "on --fixed-micro-batches.",
        trajectory=True,
    )
    balance_shares: bool = flag(
        True,
        "Give a worker that stays slow fewer rows of each batch, which changes only the rounding.",
    )
    seed: int = flag(
        0,
        "The seed of the initial weights, the order of the samples, augmentation and dropout.",
        minimum=0,
        maximum=MAX_SEED,
        trajectory=True,
    )

    def __post_init__(self) -> None:
        if self.bitwise:
            object.__setattr__(self, "fixed_micro_batches", True)
        if self.batch_size == "auto" and self.global_batch_size is None:
            raise UserError(
                "--batch-size auto needs --global-batch-size, which shapes the result and so must "
                "not depend on the amount of memory."
            )


@dataclass(frozen=True, kw_only=True)
class BitwiseConfig:
    """What a run with --bitwise does besides. None of it changes the result."""

    check_every_steps: int = flag(
        100,
        "With --bitwise, the steps between checks in which each worker computes one micro-batch "
        "of another again; 0 for none.",
        minimum=0,
    )
    graph_memory_mb: int | None = flag(
        None,
        "With --bitwise, the most memory, in MB, for the graphs that a worker keeps instead of "
        "encoding their micro-batches twice.",
        unset="what is free when the worker starts",
        minimum=0,
        maximum=10**9,
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    optimizer: str | None = flag(
        None,
        "A package.module:function that builds your own optimiser from the parameter groups.",
        unset="AdamW",
        trajectory=True,
    )
    lr: float | None = flag(
        None,
        "The peak learning rate.",
        unset="from pretrained weights 1e-5, or 5e-5 for a text encoder, and 20 times that with "
        "LoRA; else 5e-4, or 4e-4 from ViT-L up",
        minimum=0,
        maximum=MAX_FACTOR,
        trajectory=True,
        follows_model=True,
    )
    beta1: float = flag(0.9, "AdamW's beta 1.", minimum=0, maximum=0.999999, trajectory=True)
    beta2: float | None = flag(
        None,
        "AdamW's beta 2.",
        unset="0.98 for a ViT, else 0.999",
        minimum=0,
        maximum=0.999999,
        trajectory=True,
    )
    eps: float | None = flag(
        None, "AdamW's epsilon.", unset="1e-6 for a ViT, else 1e-8", minimum=0, trajectory=True
    )
    wd: float = flag(
        0.2,
        "The weight decay, except of gains, biases and temperatures. From pretrained weights the "
        "default is 0.1, or 0.01 for a text encoder.",
        minimum=0,
        trajectory=True,
        follows_model=True,
    )


@dataclass(frozen=True, kw_only=True)
class GradientConfig:
    grad_clip_norm: float | None = flag(
        None,
        "Clip the gradient to this L2 norm.",
        unset="no clipping",
        minimum=1e-12,
        maximum=MAX_FACTOR,
        trajectory=True,
    )
    fp16_allreduce: bool = flag(
        False,
        "Send gradients as float16, which makes the result depend on the number of workers.",
        trajectory=True,
    )


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    epochs: int | None = flag(None, "Train for this many epochs.", unset="use --steps", minimum=1)
    steps: int | None = flag(None, "Train for this many steps.", unset="use --epochs", minimum=1)
    stop_at_step: int | None = flag(
        None,
        "Save and stop at this step, without changing the learning-rate schedule.",
        unset="the end of the run",
        minimum=1,
    )
    warmup: float = flag(
        0.1,
        "The length of the learning-rate warm-up, in steps or, below 1, as a fraction of the run.",
        minimum=0,
        trajectory=True,
    )
    lr_scheduler: str = flag(
        "cosine",
        "The learning-rate schedule after the warm-up.",
        choices=["cosine", "const", "const-cooldown"],
        trajectory=True,
    )
    lr_cycles: float = flag(
        0.5,
        "The number of periods of the cosine learning-rate schedule.",
        minimum=0,
        trajectory=True,
    )
    epochs_cooldown: float | None = flag(
        None,
        "The epochs over which the const-cooldown schedule lowers the learning rate.",
        unset="the last fifth of the run",
        minimum=0,
        trajectory=True,
    )
    lr_cooldown_end: float = flag(
        0.0, "The final learning rate of the const-cooldown schedule.", minimum=0, trajectory=True
    )
    lr_cooldown_power: float = flag(
        1.0,
        "The exponent of the cooldown curve in the const-cooldown schedule.",
        minimum=0,
        trajectory=True,
    )

    def __post_init__(self) -> None:
        if (self.epochs is None) == (self.steps is None):
            raise UserError("give the run's length with either --epochs or --steps.")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    logs: str = flag(
        "logs",
        "The folder that holds the run folders, on storage that all hosts share.",
        place="path",
    )
    name: str | None = flag(
        None,
        "The name of the run's folder under --logs.",
        unset="the model and a digest of the settings",
        place="path",
    )
    resume: str = flag(
        "latest",
        "A run's folder, to continue it with its own settings. With --name or a full command, the "
        "run or checkpoint to branch from.",
        place="path",
    )
    amend: bool = flag(
        False,
        "Change the learning rate, schedule, length or data of a run that has begun, and keep its "
        "optimiser state and step.",
    )

    def __post_init__(self) -> None:
        if self.name is None:
            return
        logs, run = (Path(os.path.abspath(Path(self.logs, x))) for x in ("", self.name))
        if logs.is_relative_to(run) or Path(self.name).name == "..":
            raise UserError(
                f"--name {self.name} gives the run no folder of its own under --logs. "
                "Use a name such as my-run."
            )


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    save_frequency: int = flag(1, "Epochs between checkpoints; 0 for none.", minimum=0)
    save_every_steps: int = flag(0, "Steps between checkpoints; 0 for none.", minimum=0)
    save_every_minutes: float = flag(30.0, "Minutes between checkpoints; 0 for none.", minimum=0)
    keep_checkpoints: int = flag(
        3, "How many of the newest checkpoints to keep; 0 keeps all.", minimum=0
    )
    best_metric: str | None = flag(
        None,
        "Keep the checkpoint that is best by this evaluation metric, as well as the newest.",
        unset="none",
    )


@dataclass(frozen=True, kw_only=True)
class MonitoringConfig:
    log_every_n_steps: int = flag(
        100, "Steps between progress lines, if the output is not a terminal.", minimum=1
    )
    report_to: str = flag(
        "tensorboard", "Where to log the metrics: tensorboard, wandb, both or none."
    )
    eval_at_start: bool = flag(
        True, "Run the evaluations at step 0 too, to show what training has changed."
    )
    profile: bool = flag(False, "Write a profiler trace of a few steps to the run folder.")
    callbacks: tuple[str, ...] = flag(
        (), "Your own callbacks as package.module:name, which are given each step's record."
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    model: ModelConfig
    data: TrainDataConfig
    reading: ReadConfig
    batch: BatchConfig
    exactness: BitwiseConfig
    schedule: ScheduleConfig
    optimizer: OptimizerConfig
    gradients: GradientConfig
    loss: LossConfig
    towers: TowerConfig
    layer_rates: LayerRateConfig
    lora: LoraConfig
    average: AverageConfig
    compute: TrainComputeConfig
    validation: ValidationConfig
    run: RunConfig
    checkpoints: CheckpointConfig
    monitoring: MonitoringConfig
