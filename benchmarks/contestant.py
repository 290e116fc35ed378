"""Runs one trainer's own command line for a few steps, and times both trainers the same way.

python benchmarks/contestant.py hvdclip|open_clip RESULT.json STEPS [the trainer's flags]
"""

import json
import os
import sys
import time
from pathlib import Path

from peak_memory import PeakMemory
from torch.optim.optimizer import register_optimizer_step_post_hook


def load_hvdclip(commits: list[float]):
    import hvdclip.models.open_clip_model  # noqa: F401
    from hvdclip.cli.main import run
    from hvdclip.training.keeper import Keeper

    commit = Keeper.commit

    def timed_commit(*arguments):
        start = time.perf_counter()
        commit(*arguments)
        commits.append(time.perf_counter() - start)

    def train(words):
        sys.argv[1:] = ["train", *words]
        run()

    Keeper.commit = timed_commit
    return train


def load_open_clip():
    if "HOROVOD_RANK" in os.environ:  # Or every rank reads the same shards.
        os.environ.update(RANK=os.environ["HOROVOD_RANK"], WORLD_SIZE=os.environ["HOROVOD_SIZE"])
    from open_clip_train.main import main

    return main


def main() -> None:
    who, result, steps, *words = sys.argv[1:]
    commits, ends = [], []
    train = load_hvdclip(commits) if who == "hvdclip" else load_open_clip()
    memory = PeakMemory()

    def after_step(*_):
        now = time.perf_counter()
        if not ends or now - ends[-1] > 0.005:  # Horovod's optimiser calls it twice.
            ends.append(now)
        if len(ends) == int(steps) and os.environ.get("HOROVOD_RANK", "0") == "0":
            found = {"ends": ends, "commits": commits, "megabytes": memory.megabytes()}
            Path(f"{result}.part").write_text(json.dumps(found))
            Path(f"{result}.part").replace(result)

    register_optimizer_step_post_hook(after_step)
    train(words)


if __name__ == "__main__":
    main()
