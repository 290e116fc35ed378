"""Takes a step on micro-batches that are already loaded, in one process."""

from hvdclip.distributed.group import SingleProcess
from hvdclip.training.batch_stats import BatchStats
from hvdclip.training.stopwatch import Stopwatch


class ReadyBatches:
    def __init__(self, micro_batches):
        self._by_start = {x.start: x for x in micro_batches}

    def first_pass(self):
        return iter(self._by_start.values())

    def get(self, start):
        return self._by_start[start]

    def send_ahead(self):
        pass


def take_step(train_step, micro_batches, step=0):
    group, batches = SingleProcess(sums_gradients=True), ReadyBatches(micro_batches)
    stats = BatchStats(sum(len(x.ids) for x in micro_batches), "", 0, [], False, [], {})
    options = {"lr": 0.0, "key": (0, step), "watch": Stopwatch()}
    return train_step.step(group, batches, lambda _: stats, **options)[0]
