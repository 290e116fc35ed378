"""What `--bitwise` refuses, settles and records before a model is built."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hvdclip.assembly.setup import RunSetup, refuse_flags
from hvdclip.config.training import TrainConfig
from hvdclip.errors import UserError
from hvdclip.losses.fused.choice import FUSED_FROM, has_kernels
from hvdclip.models.compute import Compute
from hvdclip.training.bitwise.arithmetic import describe_arithmetic, settle_arithmetic


def prepare(setup: RunSetup) -> None:
    config = setup.config
    if not config.batch.bitwise:
        refuse_flags(config.exactness, because="a run that does not have --bitwise")
        return
    if config.gradients.fp16_allreduce:
        raise UserError(
            "--fp16-allreduce rounds each worker's own sum, and --bitwise sends integers. Leave "
            "one of them out."
        )
    if config.towers.torchcompile:
        raise UserError(
            "--torchcompile chooses kernels by the shapes that a worker has seen, which --bitwise "
            "cannot allow. Leave one of them out."
        )
    settle_arithmetic(setup.origin.identity.get("arithmetic", {}) if setup.origin else {})


def identify(config: TrainConfig, compute: Compute) -> dict[str, Any]:
    """Its entries in `run.json`."""
    if not config.batch.bitwise:
        return {}
    found = describe_arithmetic(
        compute.device,
        fast_path=config.model.fast_path,
        grad_checkpointing=config.towers.grad_checkpointing,
    )
    # A loader process has one thread, and without one the data is made with the worker's.
    found["loader threads"] = found["threads"] if config.reading.workers == 0 else 1
    if compute.device.type == "cuda":
        is_large = (config.batch.global_batch_size or FUSED_FROM) >= FUSED_FROM
        found |= {"the loss's kernels": has_kernels(compute.device)} if is_large else {}
    return {"arithmetic": found}


def flags_for(arithmetic: Mapping[str, Any], config: TrainConfig) -> dict[str, Any]:
    """What `config` needs to compute as `identify` once recorded, before an amendment."""
    flags = {k[2:].replace("-", "_"): x for k, x in arithmetic.items() if k.startswith("--")}
    if arithmetic.get("loader threads", 1) > 1:
        flags["workers"] = 0
    elif arithmetic.get("threads", 1) > 1 and config.reading.workers == 0:
        flags["workers"] = 1
    return flags
