"""Real signals that a worker sends itself at a chosen place in the product's code."""

import json
from pathlib import Path

# Each place is a function, and perhaps a string that must be among its arguments.
PLACES = {
    "encode": ["hvdclip.training.gradient_cache:GradientCache._encode"],
    "loss": ["hvdclip.distributed.horovod.group:HorovodGroup.reduce_scatter"],
    "backward": ["horovod.torch.optimizer:allreduce_async_", "ln_final.weight"],
    "synchronize": ["hvdclip.distributed.horovod.group:await_handle", "the sum of gradients"],
    "summed": ["horovod.torch.optimizer:synchronize"],
    "update": ["hvdclip.training.step:Step._update"],
    "records": ["hvdclip.runs.writer:RunWriter.flush_journal"],
    "checkpoint": ["hvdclip.atomic:_flush_folder"],
    "sync": ["hvdclip.distributed.horovod.group:HorovodGroup._result", "transfer.bytes"],
    "compare": ["hvdclip.elastic.state:ElasticState.sync"],
    "init": ["horovod.torch:init"],
    "connect": ["hvdclip.elastic.membership:_start_gloo"],
    "start": ["hvdclip.elastic.membership:init"],
    "calls": ["hvdclip.distributed.horovod.group:HorovodGroup.gather", "calls.places"],
    "shared work": ["hvdclip.distributed.horovod.group:HorovodGroup.gather", "shared.pieces"],
}


def fault(place, action="SIGKILL", *, rank=None, step=0, after=None, call=1):
    """Fires once in the whole job: on that rank, from that training step on, at its `call`th
    chance, and not before the fault whose index is `after`. `action` is a signal's name, "raise",
    a function's in `actions`, seconds to sleep, or a path whose existence to wait for."""
    target, *argument = PLACES.get(place, [place])
    keys = ("target", "argument", "action", "rank", "step", "after", "call")
    return dict(zip(keys, (target, argument, action, rank, step, after, call), strict=True))


class Faults:
    """Pass `env` to a job, and check `unfired()` at its end."""

    def __init__(self, folder, *faults, step_seconds=0, full_size=0, full_until=0, without=()):
        """Steps take `step_seconds` longer. Before step `full_until`, they crawl while there are
        fewer than `full_size` workers, so that a run does not end before a joiner has started.
        The functions named in `without` do nothing, which shows that a test needs them."""
        self.folder, self.faults = Path(folder), faults
        self.folder.mkdir(parents=True, exist_ok=True)
        pace = {"step_seconds": step_seconds, "full_size": full_size, "full_until": full_until}
        plan = {"faults": faults, "without": without, **pace}
        (self.folder / "plan.json").write_text(json.dumps(plan, default=str))
        self.env = {"TEST_FAULTS": self.folder}

    def fired(self, index):
        return (self.folder / f"fired.{index}").exists()

    def unfired(self):
        return [fault for index, fault in enumerate(self.faults) if not self.fired(index)]
