"""What --bitwise costs beside --fixed-micro-batches, and how exact its sums are.

    python benchmarks/bitwise.py [ROW ...]

docs/performance.md gives the method.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import fashion_mnist
import psutil
import torch
from training import LONG_STEPS, SHORT_STEPS, TINY, job, shards
from turns import speed_up, take_turns

import hvdclip
from hvdclip.cache import cache_folder
from hvdclip.config.launcher import LaunchConfig
from hvdclip.data.digits import write_digits
from hvdclip.launcher.drill.bits import compare_bits
from hvdclip.launcher.drill.fault_injector import Fault, FaultInjector
from hvdclip.launcher.supervisor import Launcher
from hvdclip.runs.layout import read_records

MODES = {
    "--fixed-micro-batches": ["--fixed-micro-batches"],
    "--bitwise": ["--bitwise"],
    "--bitwise, one graph": ["--bitwise", "--graph-memory-mb", 0],
}
MODELS = {
    "tiny": (TINY, "fashion", 256, SHORT_STEPS),
    "ViT-B-32": ("ViT-B-32", "short", 32, LONG_STEPS),
}


def cost(name: str, *layouts: tuple[int, int]) -> None:
    """Each layout is a number of workers, and of micro-batches for each."""
    model, data, batch, turns = MODELS[name]
    for workers, pieces in layouts:
        modes = list(MODES.items())[: 2 + (workers == 1)]
        jobs = [
            job("hvdclip", model, data, batch, *x, workers=workers, pieces=pieces) for _, x in modes
        ]
        seconds = take_turns(jobs, **turns)
        print(f"{name}, batch {batch}, {workers} worker(s) with {pieces} micro-batch(es) each")
        for (mode, _), contestant, times in zip(modes, jobs, seconds, strict=True):
            step, memory = statistics.median(times), contestant.reports[-1]["megabytes"]
            ratio = "" if times is seconds[0] else f"; {speed_up(seconds[0], times)} the time"
            print(f"  {mode:<22} {step:6.3f} s a step, {memory:5.0f} MB{ratio}", flush=True)


def bytes_sent() -> None:
    """As the loopback interface counts them."""
    for name, (model, data, batch, turns) in MODELS.items():
        sent, steps = [], 3 * turns["steps"]
        for mode in ("--fixed-micro-batches", "--bitwise"):
            contestant, counts = job("hvdclip", model, data, batch, mode, workers=2, pieces=2), []
            with contextlib.ExitStack() as stack:
                contestant.start(stack)
                for _ in range(turns["warm_up"] + steps):
                    contestant.await_step()
                    counts.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
            sent.append((counts[-1] - counts[-1 - steps]) / steps)
        print(f"{name}: {sent[0] / 1e6:.2f} MB a step, and {sent[1] / sent[0]:.3f}× with --bitwise")


@contextlib.contextmanager
def comparing_with_float64(errors: list):
    """Adds each step's relative error: that of the whole gradient, and of its worst tensor."""
    from hvdclip.training.bitwise.integer_sum import IntegerSum

    exact, before = {}, dict(vars(IntegerSum))

    def note(self, number, *rest):
        parameter = self._parameters[number]
        if self._term is not None and self._term.is_added and parameter.grad is not None:
            if parameter not in exact:
                exact[parameter] = torch.zeros_like(parameter, dtype=torch.float64)
            total = exact[parameter].numpy()
            total += parameter.grad.numpy()

    def compare(*_):
        gaps = [((x.grad - y).norm(), y.norm()) for x, y in exact.items()]
        whole = [sum(x**2 for x in column) ** 0.5 for column in zip(*gaps, strict=True)]
        errors.append((float(whole[0] / whole[1]), max(float(x / y) for x, y in gaps if y)))

    def wrap(name, first=lambda *_: None, then=lambda *_: None):
        def wrapped(*arguments):
            first(*arguments)
            result = before[name](*arguments)
            then(*arguments)
            return result

        setattr(IntegerSum, name, wrapped)

    wrap("begin", first=lambda *_: exact.clear())
    wrap("_take", first=note)
    wrap("_take_rows", first=note)
    wrap("sum", then=compare)
    try:
        yield
    finally:
        for name in ("begin", "_take", "_take_rows", "sum"):
            setattr(IntegerSum, name, before[name])


def train(run: Path, **flags) -> None:
    usual = {"global_batch_size": 256, "epochs": 1, "lr": 1e-3, "warmup": 50, "wd": 0.1}
    data = shards("fashion")
    hvdclip.train("tiny", data, logs=run.parent, name=run.name, device="cpu", **usual | flags)


def error() -> None:
    for pieces, steps in [(4, 234), (256, 20)]:
        with tempfile.TemporaryDirectory() as folder, comparing_with_float64(errors := []):
            train(Path(folder, "run"), bitwise=True, batch_size=256 // pieces, stop_at_step=steps)
        whole, worst = zip(*errors, strict=True)
        print(
            f"{pieces} micro-batches, {len(errors)} steps: the gradient is a median of "
            f"{statistics.median(whole):.1e} from the float64 sum, and at most {max(whole):.1e}; "
            f"no tensor is further than {max(worst):.1e}"
        )


def accuracy() -> None:
    shards("fashion")
    data = cache_folder("benchmarks") / "fashion"
    for bitwise in (False, True):
        scores, records = [], []
        for seed in range(3):
            with tempfile.TemporaryDirectory() as folder:
                train(run := Path(folder, "run"), bitwise=bitwise, batch_size=64, seed=seed)
                scores.append(fashion_mnist.accuracy(data, run))
                records += read_records(run, "metrics")
        redone = sum(x.get("rescaled", False) for x in records)
        print(
            f"{'--bitwise' if bitwise else 'plain'}: top-1 {statistics.mean(scores):.2%} "
            f"({', '.join(f'{x:.2%}' for x in scores)}); {redone} of {len(records)} steps rescaled"
        )


def hashes() -> None:
    """300 steps of five micro-batches, started and broken in every way."""
    write_digits(data := cache_folder("digits"))
    settings = f"--model tiny --train-data {data}/train.csv --global-batch-size 38 --batch-size 8"
    settings += (
        " --steps 300 --lr 3e-4 --grad-clip-norm 1 --save-frequency 0 --device cpu --bitwise"
    )
    starters = {
        "alone": [],
        "2 under MPI": [
            *fashion_mnist.HOROVODRUN,
            "-np",
            "2",
            "--mpi",
            "--mpi-args=--oversubscribe",
        ],
        "3 under Gloo": [*fashion_mnist.HOROVODRUN, "-np", "3", "--gloo"],
        "5 under Gloo": [*fashion_mnist.HOROVODRUN, "-np", "5", "--gloo"],
    }
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    for precision in ("fp32", "amp_bf16"):
        with tempfile.TemporaryDirectory() as folder:
            train = ["-m", "hvdclip", "train", *settings.split(), "--precision", precision]
            train += ["--logs", folder, "--name"]
            broken = Path(folder, "kills, joins and a resume")
            faults = [
                Fault("kill", 30),
                Fault("join", 50),
                Fault("kill", 90, 2),
                Fault("join", 110),
            ]
            words = [*train, broken.name, "--stop-at-step", "170"]
            launcher = Launcher(LaunchConfig(num_proc=3), words, Path(folder, "workers"))
            launcher.run(FaultInjector(launcher, broken, faults, 3).tick)
            assert sum(x["event"] == "recovered" for x in read_records(broken, "events")) == 2
            for name, starter in (starters | {broken.name: starters["2 under MPI"]}).items():
                command = [*starter, sys.executable, *train, name]
                subprocess.run(command, check=True, capture_output=True, timeout=1800)
            bits = compare_bits([Path(folder, x) for x in (*starters, broken.name)])
        print(
            precision, *(f"  {x} {name}" for name, x in bits.sha256.items()), sep="\n", flush=True
        )
        assert bits.agree


ROWS = {
    "hashes": hashes,
    "tiny": lambda: cost("tiny", (1, 4), (2, 1)),
    "vit": lambda: cost("ViT-B-32", (1, 4)),
    "vit-two-workers": lambda: cost("ViT-B-32", (2, 1)),
    "bytes": bytes_sent,
    "error": error,
    "accuracy": accuracy,
}

if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for row in sys.argv[1:] or ROWS:
        ROWS[row]()
        sys.stdout.flush()
