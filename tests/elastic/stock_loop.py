"""A loop written for Horovod's `TorchState`, with `ElasticState` in its place. Argument: a folder.

In step 3 rank 0 fails just before the commit that the others make. In step 6 rank 1 dies. After
step 9 a worker joins. Each worker writes what it ends with.
"""

import argparse
import collections
import os
import signal
import sys
import time
from pathlib import Path

import horovod.torch as hvd
import torch
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.elastic import state as stock

import hvdclip

SAMPLES, BATCH = 200, 4


class Tally:
    def __init__(self, steps=0):
        self.steps = steps


class TallyHandler(stock.StateHandler):
    def save(self):
        self.saved = self.value.steps

    def restore(self):
        self.value = Tally(self.saved)

    def sync(self):
        self.value.steps = hvd.broadcast_object(self.value.steps)


def main(folder):
    stock.set_handler_registry([(Tally, TallyHandler), *stock.get_handler_registry()])
    hvdclip.init()
    state = hvdclip.ElasticState(
        torch.nn.Linear(1, 1),
        sampler=hvd.elastic.ElasticSampler(range(5)),
        tally=Tally(),
        sizes=collections.defaultdict(list),
        options=argparse.Namespace(first=os.getpid(), steps=0),
        own=None,
    )
    # Weight i counts how often sample i has been trained on.
    state.model = torch.nn.Embedding.from_pretrained(torch.zeros(SAMPLES, 1), freeze=False)
    optimizer = torch.optim.SGD(state.model.parameters(), lr=1)
    state.optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
    state.sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
    resets, agreed = [], []
    state.register_reset_callbacks([lambda: resets.append(hvd.size())])

    def once(name, step, rank):
        if (state.cursor.step, hvd.rank()) == (step, rank) and not (folder / name).exists():
            (folder / name).touch()
            return True

    @hvdclip.elastic_run
    def train(state):
        agreed.append(len(set(hvd.allgather_object(state.own))) == 1)
        loader = torch.utils.data.DataLoader(range(SAMPLES), BATCH, sampler=state.sampler)
        for number, ids in enumerate(loader):
            state.optimizer.zero_grad()
            state.tally.steps += 1
            state.options.steps += 1
            state.sizes[hvd.size()].append(state.cursor.step)
            state.own = os.getpid()
            if once("died", 5, rank=1):
                os.kill(os.getpid(), signal.SIGKILL)
            (-state.model(ids).sum()).backward()
            state.optimizer.step()
            state.sampler.record_batch(number, BATCH)
            if once("failed", 2, rank=0):
                time.sleep(0.3)
                raise HorovodInternalError("a planned fault")
            if once("grown", 8, rank=0):
                with (folder / "hosts").open("a") as hosts:
                    hosts.write("127.0.1:1\n")
            state.cursor.advance()
            state.commit()
            while state.cursor.step == 9 and hvd.size() < 3:
                time.sleep(0.05)
                state.check_host_updates()

    train(state)
    ending = {
        "counts": state.model.weight.flatten().tolist(),
        "steps": [state.cursor.step, state.tally.steps, state.options.steps],
        "sizes": dict(state.sizes),
        "first": state.options.first,
        "agreed": agreed,
        "resets": resets,
    }
    torch.save(ending, folder / f"end{hvd.rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
