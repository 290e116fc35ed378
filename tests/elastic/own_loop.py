"""A user's own elastic loop, which averages gradients. Arguments: a folder, and "ours" or "stock".

Rank 0 dies in step 4, and the others' gradients come back unreduced. In step 8 the new rank 0
dies after the optimiser's step, before the commit.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import hvdclip
from tests.faults.actions import lose_the_sum

STEPS = 12


def build(seed):
    torch.manual_seed(seed)
    model = torch.nn.ModuleList([torch.nn.Linear(5, 4), torch.nn.Linear(5, 4)]).double()
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def batch(step):
    return torch.randn(2, 7, 5, generator=torch.Generator().manual_seed(step)).double()


def schedule(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6])


def main(folder, decorator):
    import horovod.torch as hvd

    ours = decorator == "ours"
    hvdclip.init() if ours else hvd.init()
    model, optimizer = build(seed=hvd.rank())  # The first sync has to make them alike.
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=5)
    # Loading a sampler's state asks Horovod for its size, so a rollback needs it running.
    others = {"scheduler": schedule(optimizer), "sampler": hvd.elastic.ElasticSampler(range(9))}
    state = hvdclip.ElasticState(model, optimizer, scaler, seen=[], **others)

    def die_once(step):
        if state.cursor.step == step and hvd.rank() == 0 and not (folder / f"died{step}").exists():
            (folder / f"died{step}").touch()
            time.sleep(1)  # Until the others have sent their gradients.
            os.kill(os.getpid(), signal.SIGKILL)

    @(hvdclip.elastic_run if ours else hvd.elastic.run)
    def train(state):
        while state.cursor.step < STEPS:
            state.seen.append(state.cursor.step)
            x, y = batch(state.cursor.step)[:, hvd.rank() :: hvd.size()]
            optimizer.zero_grad()
            if state.cursor.step == 3 and not (folder / "unreduced").exists():
                lose_the_sum(None, folder / "unreduced")
            scaler.scale(hvdclip.ClipLoss()(model[0](x), model[1](y), 2.0)).backward()
            die_once(3)
            optimizer.synchronize()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
            scaler.update()
            state.scheduler.step()
            if ours:
                die_once(7)
            state.cursor.advance(steps_per_epoch=5)
            state.commit()

    train(state)
    ending = {"model": model.state_dict(), "seen": state.seen, "scale": scaler.get_scale()}
    ending["share"] = len(state.sampler)
    torch.save(ending | {"cursor": state.cursor.state_dict()}, folder / "end.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
