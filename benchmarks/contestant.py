"""Runs one trainer's own command line, and writes a line to PIPE after each optimiser step.

python benchmarks/contestant.py hvdclip|open_clip PIPE [the trainer's flags]
"""

import json
import os
import sys
import time
from pathlib import Path

from peak_memory import PeakMemory

from hvdclip.elastic.environment import shorten_spinning


def load_hvdclip(report: dict):
    import hvdclip.models.open_clip.model  # noqa: F401
    from hvdclip.cli.main import run
    from hvdclip.training.trainer import Trainer

    commit = Trainer._commit

    def timed_commit(*arguments):
        start = time.perf_counter()
        commit(*arguments)
        report["commit"] = time.perf_counter() - start

    def train(words):
        sys.argv[1:] = ["train", *words]
        run()

    Trainer._commit = timed_commit
    return train


def load_open_clip():
    if "HOROVOD_RANK" in os.environ:  # Or every rank reads the same shards.
        os.environ.update(RANK=os.environ["HOROVOD_RANK"], WORLD_SIZE=os.environ["HOROVOD_SIZE"])
    from open_clip_train.main import main

    return main


def main() -> None:
    who, pipe, *words = sys.argv[1:]
    report, steps = {}, [0]
    if who == "hvdclip":
        shorten_spinning()  # As its command does, before torch is imported.
    from torch.optim.optimizer import register_optimizer_step_post_hook

    train = load_hvdclip(report) if who == "hvdclip" else load_open_clip()
    memory = PeakMemory()

    def after_step(optimizer, *_):
        # Under open_clip, Horovod's optimiser calls the hook twice for one step.
        step = int(next(iter(optimizer.state.values()))["step"])
        if step > steps[-1]:
            steps.append(step)
            Path(pipe).write_text(json.dumps(report | {"megabytes": memory.megabytes()}) + "\n")

    if os.environ.get("HOROVOD_RANK", "0") == "0":
        register_optimizer_step_post_hook(after_step)
    train(words)


if __name__ == "__main__":
    main()
