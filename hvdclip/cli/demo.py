"""Train the tiny model on captioned digits with two elastic workers, and kill one on the way.

It then trains again with one worker and no fault, and shows that both runs have the same bits.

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
from hvdclip.config.launcher import DemoConfig, LaunchConfig
from hvdclip.errors import JobStop

log = logging.getLogger(__name__)

_COMMAND = """-m hvdclip train --model tiny --device cpu --global-batch-size 96 --batch-size 48
    --bitwise --steps 240 --lr 1e-3 --warmup 30 --wd 0.1 --grad-clip-norm 1 --save-frequency 0
    --log-every-n-steps 30 --train-data {data}/train.csv --logs {run.parent} --name {run.name}"""
_EXTRAS = """--save-every-steps 80 --eval-by-steps --zeroshot-frequency 80 --probe-frequency 240
    --zeroshot-data {data}/test.csv --templates {data}/templates.txt
    --probe-train-data {data}/train.csv --probe-test-data {data}/test.csv"""


def main(words: Sequence[str]) -> int:
    config = parse("demo", __doc__, DemoConfig, words)
    from hvdclip.data.digits import write_digits
    from hvdclip.launcher.drill.bits import compare_bits
    from hvdclip.launcher.drill.fault_injector import Fault, FaultInjector, seconds_to_recover
    from hvdclip.launcher.supervisor import Launcher
    from hvdclip.report.writing import write_report
    from hvdclip.runs.status import read_status

    run, data = Path(config.logs) / time.strftime("demo-%Y%m%d-%H%M%S"), cache_folder("digits")
    unbroken = run / "unbroken"

    def job(text: str, folder: Path, workers: int) -> Launcher:
        command = [word.format(data=data, run=folder) for word in text.split()]
        return Launcher(
            LaunchConfig(num_proc=workers, backend="local"), command, folder / "workers"
        )

    launcher = job(f"{_COMMAND} {_EXTRAS}", run, 2)
    write_digits(data)
    kill = Fault("kill", step=60, rank=0)
    launcher.run(FaultInjector(launcher, run, [kill], workers=2).tick)
    if kill.time is None or (seconds := seconds_to_recover(run, kill.time)) is None:
        raise JobStop("the run ended before a worker could be killed.")
    log.info("Again, with one worker and no fault.")
    job(_COMMAND, unbroken, 1).run()
    bits = compare_bits([run, unbroken])
    write_report([run], None)
    results = read_status(run)["results"]
    print(
        f"\nRank 0 was killed after step {kill.step}; the next step ended {seconds:.1f} s later.",
        f"Held-out accuracy: {results['zeroshot']['zeroshot_acc1']:.1%} zero-shot, "
        f"{results['probe']['lp_acc1']:.1%} with a linear probe.",
        f"The run is in {run.absolute()}; open report.html there.",
        "\nSHA-256 of the weights:",
        f"  two workers, one killed  {bits.sha256[run.name]}",
        f"  one worker, unbroken     {bits.sha256[unbroken.name]}",
        "The two runs have the same bits." if bits.agree else "The two runs DIFFER.",
        sep="\n",
    )
    return 0 if bits.agree else 1
