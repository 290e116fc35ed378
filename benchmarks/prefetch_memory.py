"""The host memory of a training job and its loaders, as one worker's share of a batch grows.

    python benchmarks/prefetch_memory.py [--shares 512 32768] [--device cuda]

A nearly free model reads 224-pixel crops in micro-batches of 256. Memory is the peak of the
processes' proportional set sizes, which count a shared page once.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from data_decoding import write_model
from training import shards

from hvdclip.runs.layout import read_records

STEPS = 1


def repeated_shards(folder, samples):
    shard, count = Path(shards("short")).with_name("0.tar"), -(-samples // 512)
    for number in range(count):
        (folder / f"{samples}-{number}.tar").symlink_to(shard)
    return f"{folder}/{samples}-{{0..{count - 1}}}.tar"


def megabytes(root):
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_full_info().pss
    return total / 2**20


def measure(share, options, folder):
    words = [sys.executable, "-m", "hvdclip", "train", "--model", write_model(folder)]
    words += [
        "--train-data",
        repeated_shards(folder, share),
        "--train-num-samples",
        share * STEPS,
        "--epochs",
        1,
    ]
    words += ["--global-batch-size", share, "--batch-size", 256, "--device", options.device]
    words += ["--report-to", "none", "--logs", folder, "--name", share]
    job, peak = psutil.Popen(list(map(str, words)), stderr=subprocess.PIPE, text=True), 0
    while job.poll() is None:
        peak = max(peak, megabytes(job))
        time.sleep(0.1)
    assert job.returncode == 0, job.stderr.read()
    assert [x["samples"] for x in read_records(folder / str(share), "metrics")] == [share] * STEPS
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shares", type=int, nargs="+", default=[512, 4096, 32_768])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for share in options.shares:
            peak, pixels = measure(share, options, Path(folder)), share * 224 * 224 * 3 / 2**20
            print(
                f"Host memory, batch {share}, {pixels:,.0f} MB of pixels: {peak:,.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
