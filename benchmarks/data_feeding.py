"""How fast one loader feeds a whole run, and what loading costs the training process.

    pip install 'webdataset<=0.2.86' pandas
    python benchmarks/data_feeding.py [--no-peer]

The model reads 224-pixel images and computes next to nothing. Each trainer gets two cores and one
loader, and its rate is set against that at which one core only decodes the same JPEGs with Pillow.
The rates are by the wall clock, between the ends of the first epoch and the last. Each figure for
hvdclip is the median of several rounds.
"""

import argparse
import io
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from data_decoding import scratch_folder, training_batches, write_model, write_shards
from PIL import Image
from turns import speed_up


def decoding_rate(folder):
    with tarfile.open(folder / "0.tar") as archive:
        jpegs = [archive.extractfile(x).read() for x in archive if x.name.endswith(".jpg")]
    rates = []
    for _ in range(5):
        start = time.thread_time()
        for jpeg in jpegs:
            Image.open(io.BytesIO(jpeg)).load()
        rates.append(len(jpegs) / (time.thread_time() - start))
    return statistics.median(rates)


def hvdclip_rate(flags, logs, steps_per_epoch):
    command = [sys.executable, "-m", "hvdclip", "train", *flags, "--logs", logs, "--name", "run"]
    subprocess.run([*command, "--report-to", "none"], check=True, capture_output=True)
    lines = (logs / "run/metrics.jsonl").read_text().splitlines()
    first, *later = map(json.loads, lines[steps_per_epoch - 1 :])
    return sum(x["samples"] for x in later) / (later[-1]["time"] - first["time"])


def open_clip_rate(flags, logs, samples, threads):
    """By the time at which it announces each epoch."""
    command = [sys.executable, "-m", "open_clip_train.main", *flags, "--logs", logs]
    command += ["--dataset-type", "webdataset", "--train-num-samples", str(samples)]
    command += ["--opt-kwargs", "fused=True", "--persistent-workers"]
    env = os.environ | {"OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as job:
        starts = [time.monotonic() for line in job.stderr if re.search(r"Start epoch \d", line)]
    assert job.returncode == 0
    return samples * (len(starts) - 2) / (starts[-1] - starts[1])


def microseconds_in_the_trainer(model, shards, batch_size, epochs):
    """All its threads: ordering, receiving and dropping micro-batches."""
    with training_batches(model, shards, batch_size, workers=1) as epoch:
        costs = []
        for _ in range(epochs):
            start = time.process_time()
            samples = sum(len(ready.ids) for ready in epoch())
            costs.append(1e6 * (time.process_time() - start) / samples)
        return statistics.median(costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=4096)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with scratch_folder() as scratch:
        folder, batch = Path(scratch), options.batch_size
        shards, model = write_shards(folder, options.samples, 256), write_model(folder)
        flags = ["--model", model, "--train-data", shards, "--batch-size", str(batch)]
        flags += ["--epochs", str(options.epochs), "--workers", "1", "--device", "cpu"]
        flags += ["--precision", "fp32", "--save-frequency", "0"]
        decoded, rates = [decoding_rate(folder)], []
        for number in range(options.repeats):
            rates.append(hvdclip_rate(flags, folder / f"ours{number}", options.samples // batch))
            decoded.append(decoding_rate(folder))
        around = list(map(statistics.mean, itertools.pairwise(decoded)))
        decoding = statistics.median(around)
        print(f"decoding alone: {decoding:.0f} samples/s")
        print(f"hvdclip: {statistics.median(rates):.0f} samples/s, {speed_up(around, rates)} that")
        for threads in (1, 2) if options.peer else ():
            rate = open_clip_rate(flags, folder / f"theirs{threads}", options.samples, threads)
            print(
                f"open_clip, {threads} threads: {rate:.0f} samples/s, {rate / decoding:.2f}× that"
            )
        for size in (64, batch):
            cost = microseconds_in_the_trainer(model, shards, size, options.repeats)
            print(f"loading in the training process, by {size}: {cost:.1f} µs a sample")


if __name__ == "__main__":
    main()
