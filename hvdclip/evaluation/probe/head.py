"""CLAP's probe: a linear or MLP head, trained by Adam on frozen features."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.config.evaluation import HeadConfig
from hvdclip.config.training import ScheduleConfig
from hvdclip.distributed import trees
from hvdclip.errors import UserError
from hvdclip.evaluation.metrics.classification import ranking_metrics
from hvdclip.evaluation.probe.labelled import Labelled
from hvdclip.losses.linear_probe import LPLoss
from hvdclip.training.schedule import Schedule

_FEWEST_STEPS, _FEWEST_EPOCHS = 2000, 10
_MOST_VALIDATIONS = 50


def with_defaults(config: HeadConfig, *, multi_label: bool) -> HeadConfig:
    if multi_label and config.loss == "ce":
        raise UserError("--loss ce takes one label a sample, and the data has several. Use bce.")
    return replace(
        config,
        loss=config.loss or ("bce" if multi_label else "ce"),
        head=config.head or "linear",
        lr=3e-3 if config.lr is None else config.lr,
    )


def _layers(width: int, classes: int, *, mlp: bool) -> nn.Sequential:
    hidden = [("hidden", nn.Linear(width, 2 * width)), ("relu", nn.ReLU())] if mlp else []
    output = nn.Linear(2 * width if mlp else width, classes)
    return nn.Sequential(OrderedDict([*hidden, ("output", output)]))


def build_head(state: Mapping[str, Tensor]) -> nn.Sequential:
    """From `output.weight` and `output.bias`, and for an MLP the same of `hidden`."""
    first = state.get("hidden.weight", state["output.weight"])
    with torch.device("meta"):
        head = _layers(first.shape[1], len(state["output.bias"]), mlp="hidden.weight" in state)
    head.load_state_dict(trees.copy_to_cpu(dict(state)), assign=True)
    return head


def train_head(
    train: Labelled,
    val: Labelled,
    classes: int,
    config: HeadConfig,
    seed: int,
    device: torch.device,
) -> dict[str, Any]:
    """The `state` of the `epoch` that did best on `val`. `config` has its defaults filled in."""
    assert config.loss is not None and config.lr is not None
    mean, spread = train.vectors.mean(0), train.vectors.std(0, correction=0)
    # One scale for all features: Adam gets the range it expects, and no dead one is magnified.
    scale = spread.square().mean().sqrt().clamp(min=1e-12)
    vectors, targets = (train.vectors - mean).div_(scale).to(device), train.targets.to(device)
    held_out = (val.vectors - mean).div_(scale).to(device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        head = _layers(len(mean), classes, mlp=config.head == "mlp").to(vectors)
    loss = LPLoss(config.loss)

    def trials() -> Iterator[tuple[tuple[float, float], int, Any]]:
        for epoch in _train(head, Labelled(vectors, targets), loss, config, seed):
            with torch.no_grad():
                logits = head(held_out).cpu()
            if not logits.isfinite().all():
                raise UserError(f"the head diverged in epoch {epoch}. Try a lower --lr.")
            merit = (
                _accuracy(logits, val.targets),
                -loss.row_losses(logits, val.targets).sum().item(),
            )
            yield merit, epoch, trees.copy_to_cpu(head.state_dict())

    _, epoch, state = max(trials(), key=lambda trial: trial[0])
    first = "hidden" if config.head == "mlp" else "output"
    state[f"{first}.weight"] /= scale
    state[f"{first}.bias"] -= state[f"{first}.weight"] @ mean
    return {"state": state, "epoch": epoch}


def _train(
    head: nn.Module, data: Labelled, loss: LPLoss, config: HeadConfig, seed: int
) -> Iterator[int]:
    """Yields the number of each epoch after which the head is to be judged."""
    assert config.lr is not None
    count, size = len(data.targets), config.global_batch_size
    steps = -(-count // size)
    epochs = config.epochs or max(_FEWEST_EPOCHS, -(-_FEWEST_STEPS // steps))
    schedule = Schedule(ScheduleConfig(epochs=epochs), config.lr, steps)
    optimizer = torch.optim.Adam(head.parameters(), fused=True)
    random = torch.Generator().manual_seed(seed)
    for epoch in range(epochs):
        order = torch.randperm(count, generator=random).to(data.vectors.device)
        for step, rows in enumerate(order.split(size), start=epoch * steps):
            optimizer.param_groups[0]["lr"] = schedule.lr(step)
            optimizer.zero_grad()
            with torch.enable_grad():
                loss.row_losses(head(data.vectors[rows]), data.targets[rows]).mean().backward()
            optimizer.step()
        if (epochs - epoch - 1) % -(-epochs // _MOST_VALIDATIONS) == 0:
            yield epoch + 1


def _accuracy(logits: Tensor, targets: Tensor) -> float:
    if targets.ndim == 2:
        return ranking_metrics(logits, targets).get("map", 0.0)
    return (logits.argmax(1) == targets).double().mean().item()
