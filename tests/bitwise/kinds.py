"""A script that trains every kind of run in turn, alone or as one worker of a job."""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvdclip
from tests.api import parts


class Awkward(parts.Towers):
    """Batch norm, dropout, a layer that reentrant checkpoints share, and one that few rows use."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.shared = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))

    def forward(self, *inputs):
        a, b = super().forward(*inputs)
        return tuple(checkpoint(self.shared, x, use_reentrant=True) for x in (a, b))


class SomeBad(parts.Pairs):
    def __getitem__(self, index):
        return None if index == 7 else super().__getitem__(index)


def penalised_loss(model):
    """It reads a weight itself."""
    return lambda a, b, logit_scale: (
        parts.clip_loss(a, b, logit_scale) + model.b.weight.square().sum()
    )


def train_all(kinds, logs, **more):
    for name, flags in kinds.items():
        hvdclip.train(**flags, logs=logs, name=name, **more)
    model, own = Awkward(), {"bitwise": True, "batch_size": 5, "max_bad_fraction": 0.5}
    own |= {"precision": "fp32", "check_every_steps": 2, "optimizer": parts.sgd}
    parts.train(logs, model, SomeBad(), name="own", loss=penalised_loss(model), **own, **more)


if __name__ == "__main__":
    train_all(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
