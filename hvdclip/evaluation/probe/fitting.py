"""Fits one head to one split of the data with one seed, by either protocol."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hvdclip.config.evaluation import HeadConfig, ProbeConfig
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.probe import logistic
from hvdclip.evaluation.probe.data import Split
from hvdclip.evaluation.probe.head import train_head, with_defaults
from hvdclip.evaluation.probe.logistic import on_one_worker
from hvdclip.evaluation.probe.regression import Regression
from hvdclip.evaluation.probe.splitting import split_rows


@dataclass(frozen=True)
class FittedHead:
    state: dict[str, Tensor]
    metadata: dict[str, Any]
    rows: Tensor
    """A mask of the training rows that it was fitted on, before any refit."""


def settle_protocol(config: ProbeConfig, multi_label: bool) -> ProbeConfig:
    needs_head = multi_label or config.adam != HeadConfig()
    if config.protocol == "clip" and needs_head:
        cause = "multi-label data" if multi_label else "flags of a head, such as --loss or --lr"
        raise UserError(f"--protocol clip does not take {cause}. Use --protocol head.")
    if config.protocol != "head" and not needs_head:
        return replace(config, protocol="clip")
    if config.strength is not None:
        raise UserError("--strength belongs to --protocol clip. Leave it out for a head.")
    return replace(
        config, protocol="head", adam=with_defaults(config.adam, multi_label=multi_label)
    )


def fit_head(
    work: SharedWork, name: str, split: Split, config: ProbeConfig, seed: int, device: torch.device
) -> FittedHead:
    """`config` has a settled protocol and one number of shots. Every worker must call it."""
    (shots,), classes, tunes = config.shot_counts, int(split.seen.sum()), config.strength is None
    fitted, held = split_rows(
        split.train.targets, shots=shots, hold_out=tunes and split.val is None, seed=seed
    )
    train, val = split.train[fitted], split.val or split.train[held]
    if tunes and not len(val.targets):
        raise UserError(
            "no sample is left to tune the probe on. Give --val-data with classes of "
            "--train-data, more samples of each class, or fix --strength."
        )
    sizes = {"train_samples": len(train.targets), "val_samples": len(val.targets)}
    if config.protocol == "head":
        trained = on_one_worker(
            work, name, lambda: train_head(train, val, classes, config.adam, seed, device)
        )
        return FittedHead(trained["state"], {"epoch": trained["epoch"]} | sizes, fitted)
    strength, weights, tried = config.strength, None, []
    if strength is None:
        best = logistic.sweep(work, name, train, val, classes, device)
        strength, weights = best.strength, best.weights
        tried = [{"strength": k, "val_acc1": x} for k, x in best.accuracies.items()]
    if weights is None or shots is None:  # A few-shot probe sees its shots alone.
        if shots is None:
            train = split.train + split.val if split.val else split.train
        weights = on_one_worker(
            work, name, lambda: Regression(train, classes, device).fit(strength, weights)
        )
    weights = weights.to(train.vectors.dtype)
    state = {"output.weight": weights[:, :-1], "output.bias": weights[:, -1]}
    return FittedHead(state, {"strength": strength, "sweep": tried} | sizes, fitted)
