"""A module and a dataset as a user might write them, and the dense loop that they must match."""

import hashlib
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import hvdclip
from hvdclip.data.sampler import Sampler

SAMPLES, BATCH, STEPS = 40, 10, 9


class Pairs(torch.utils.data.Dataset):
    """It draws from all three generators. Few samples are marked for the rare layer."""

    def __init__(self, size=SAMPLES, seed=0):
        self.x = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(6) + torch.from_numpy(np.random.randn(6)).float() + random.random()
        return self.x[index], self.x[index].flip(0) + noise / 10, index % 20 == 3


class Towers(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.a = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
            self.b, self.rare = nn.Linear(6, 4), nn.Linear(6, 4)

    def forward(self, x, y, is_rare):
        x *= 2  # In place, which a second pass must not see.
        b = self.b(y)
        if is_rare.any():
            b = b + self.rare(y) * is_rare[:, None]
        return self.a(x), b


def sgd(groups):
    return torch.optim.SGD(groups, lr=0.05, momentum=0.9)


def train(logs, model=None, train_data=None, **changes):
    settings = {"global_batch_size": BATCH, "batch_size": 4, "steps": STEPS, "precision": "fp64"}
    settings |= {"warmup": 0, "lr_scheduler": "const", "report_to": "none", "name": "run"}
    model, train_data = Towers() if model is None else model, train_data or Pairs()
    return hvdclip.train(model, train_data, logs=logs, **settings | changes)


def keyed_item(dataset, epoch, index):
    digest = hashlib.blake2b(repr(("item", 0, epoch, int(index))).encode(), digest_size=8).digest()
    seed = int.from_bytes(digest, "little")
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed % 2**32)
    return dataset[int(index)]


def clip_loss(a, b, scale):
    logits, targets = scale * a @ b.T, torch.arange(len(a))
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


def train_densely(model, dataset, make_optimizer, loss=clip_loss, bad=()):
    """One pass over each whole batch. Returns the losses."""
    scale = nn.Parameter(torch.tensor(math.log(1 / 0.07), dtype=torch.float64))
    parameters = [*model.double().parameters(), scale]
    groups = [{"params": [x for x in parameters if x.ndim < 2], "weight_decay": 0}]
    optimizer = make_optimizer([*groups, {"params": [x for x in parameters if x.ndim == 2]}])
    sampler, losses = Sampler(dataset, seed=0, batch_size=BATCH), []
    for step in range(STEPS):
        epoch, epoch_step = divmod(step, sampler.steps_per_epoch)
        ids = [x for x in sampler.batch(epoch, epoch_step) if x not in bad]
        x, y, is_rare = torch.utils.data.default_collate(
            [keyed_item(dataset, epoch, x) for x in ids]
        )
        a, b = map(F.normalize, model(x.double(), y.double(), is_rare))
        optimizer.zero_grad()
        losses.append(loss(a, b, scale.exp()))
        losses[-1].backward()
        optimizer.step()
        scale.data.clamp_(0, math.log(100))
    return [x.item() for x in losses]


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=1e-9)
