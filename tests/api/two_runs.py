"""A script of several calls. Its arguments are the folder to work in, and a variation."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.utils.checkpoint import checkpoint

from tests.api.parts import Pairs, Towers, sgd, train

folder, variation = Path(sys.argv[1]), sys.argv[2]
# Only the worker that the others will copy needs the right seed. The launcher's may be any.
may_be_copied = "HVDCLIP_JOB" in os.environ or os.environ.get("HOROVOD_RANK", "0") == "0"
model = Towers(seed=0 if may_be_copied and not (folder / "first").exists() else os.getpid())
if variation == "hidden tensor":
    model.b.register_forward_hook(lambda *x, shift=torch.randn(4): x[2] + shift)  # noqa: B008
if variation == "annealed":
    factor = [1.0]
    callbacks = [lambda record: factor.append(record["step"] / 2)]
    train(folder, model, loss=lambda a, b: factor[-1] * (a * b).mean(), callbacks=callbacks)
data = Pairs(seed=os.getpid() if variation == "other data" else 0)
run = train(folder, model, data, name="first", optimizer=sgd, val_data=Pairs(15, seed=1))
# With Horovod's hooks still on the model, this would send gradients from one worker.
if run.rank == 0:
    model.b(torch.ones(6).double()).sum().backward()
model.a.requires_grad_(False)
train(folder, model, data, name="second", steps=30, lr=0.01)


class Shared(Towers):
    """It has a layer that is laid out oddly, and that two reentrant checkpoints share."""

    def __init__(self):
        super().__init__()
        self.b.weight.data = self.b.weight.data.T.contiguous().T

    def forward(self, x, y, is_rare):
        return [checkpoint(self.b, z.requires_grad_(), use_reentrant=True) for z in (x, y)]


train(folder, Shared(), name="third")
decayed = Towers()
train(folder, decayed, loss=lambda a, b: (a * b).mean() + decayed.b.weight.norm(), name="fourth")
save_file(model.state_dict(), folder / f"{os.getpid()}.safetensors")
