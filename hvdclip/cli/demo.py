"""Train the tiny model on captioned digits with two elastic workers, and kill one on the way.

Example:
  hvdclip demo
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from hvdclip.cache import cache_folder
from hvdclip.cli.arguments import parse
from hvdclip.config.cluster import DemoConfig, LaunchConfig
from hvdclip.errors import JobStop

log = logging.getLogger(__name__)

_SETTINGS = """--model tiny --device cpu --global-batch-size 96 --batch-size 96 --steps 240
    --lr 1e-3 --warmup 30 --wd 0.1 --grad-clip-norm 1 --save-frequency 0 --log-every-n-steps 30
    --eval-by-steps --zeroshot-frequency 80 --probe-frequency 240"""


def main(words: Sequence[str]) -> int:
    config = parse("demo", __doc__, DemoConfig, words)
    from hvdclip.cluster.launcher import Launcher
    from hvdclip.cluster.saboteur import Fault, Saboteur, seconds_to_recover
    from hvdclip.data.digits import write_digits
    from hvdclip.runs.layout import read_records

    run = Path(config.logs).absolute() / time.strftime("demo-%Y%m%d-%H%M%S")
    data = cache_folder("digits")
    write_digits(data)
    command = [
        "-m",
        "hvdclip",
        "train",
        *_SETTINGS.split(),
        "--train-data",
        str(data / "train.csv"),
    ]
    test, templates = str(data / "test.csv"), str(data / "templates.txt")
    command += ["--zeroshot-data", test, "--templates", templates]
    command += ["--probe-train-data", str(data / "train.csv"), "--probe-test-data", test]
    command += ["--logs", str(run.parent), "--name", run.name]
    launcher = Launcher(LaunchConfig(num_proc=2), command, run / "workers")
    kill = Fault("kill", step=60, rank=0)
    launcher.run(Saboteur(launcher, run, [kill], workers=2).tick)
    if kill.time is None or (seconds := seconds_to_recover(run, kill.time)) is None:
        raise JobStop("the run ended before a worker could be killed.")
    print(
        f"\nRank 0 was killed after step {kill.step}; the next step was done {seconds:.1f} s later."
    )
    last = {k: x for record in read_records(run, "results") for k, x in record["metrics"].items()}
    print(
        f"Held-out accuracy: {last['zeroshot_acc1']:.1%} zero-shot, "
        f"{last['lp_acc1']:.1%} with a linear probe."
    )
    print(f"The run is in {run}")
    return 0
