"""Train the tiny model on captioned digits with two elastic workers, and kill one on the way.

Example:
  hvdclip demo
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from hvdclip.cache import cache_folder
from hvdclip.cli.arguments import parse
from hvdclip.config.launcher import DemoConfig, LaunchConfig
from hvdclip.errors import JobStop

_COMMAND = """-m hvdclip train --model tiny --device cpu --global-batch-size 96 --batch-size 96
    --steps 240 --lr 1e-3 --warmup 30 --wd 0.1 --grad-clip-norm 1 --save-frequency 0
    --save-every-steps 80 --log-every-n-steps 30
    --eval-by-steps --zeroshot-frequency 80 --probe-frequency 240
    --train-data {data}/train.csv --zeroshot-data {data}/test.csv --templates {data}/templates.txt
    --probe-train-data {data}/train.csv --probe-test-data {data}/test.csv
    --logs {run.parent} --name {run.name}"""


def main(words: Sequence[str]) -> int:
    config = parse("demo", __doc__, DemoConfig, words)
    from hvdclip.data.digits import write_digits
    from hvdclip.launcher.drill.fault_injector import Fault, FaultInjector, seconds_to_recover
    from hvdclip.launcher.supervisor import Launcher
    from hvdclip.report.writing import write_report
    from hvdclip.runs.status import read_status

    run, data = Path(config.logs) / time.strftime("demo-%Y%m%d-%H%M%S"), cache_folder("digits")
    command = [word.format(data=data, run=run) for word in _COMMAND.split()]
    launcher = Launcher(LaunchConfig(num_proc=2, backend="local"), command, run / "workers")
    write_digits(data)
    kill = Fault("kill", step=60, rank=0)
    launcher.run(FaultInjector(launcher, run, [kill], workers=2).tick)
    if kill.time is None or (seconds := seconds_to_recover(run, kill.time)) is None:
        raise JobStop("the run ended before a worker could be killed.")
    write_report([run], None)
    results = read_status(run)["results"]
    print(
        f"\nRank 0 was killed after step {kill.step}; the next step ended {seconds:.1f} s later.",
        f"Held-out accuracy: {results['zeroshot']['zeroshot_acc1']:.1%} zero-shot, "
        f"{results['probe']['lp_acc1']:.1%} with a linear probe.",
        f"The run is in {run.absolute()}; open report.html there.",
        sep="\n",
    )
    return 0
