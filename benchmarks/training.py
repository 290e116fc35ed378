"""Training speed beside open_clip's own trainer: same model, shards, batch and cores, in turn.

    python benchmarks/training.py [ROW ...]

A figure is the median time between optimiser steps, after the first two, so it covers loading,
decoding, both passes and the update. Memory is the peak above the process after its imports, and
leaves out open_clip's loader process. The peers are installed from PyPI into hvdclip's cache:
the current open_clip, and 3.3.0 for Horovod, which later ones have dropped.
"""

import contextlib
import io
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fashion_mnist
import numpy as np
import psutil
from PIL import Image

import hvdclip
from hvdclip.cache import cache_folder
from hvdclip.runs.layout import read_records

TINY = f"local-dir:{Path(hvdclip.__file__).parent}/models/presets/tiny"
WORDS = """a the of on in with and at by near red blue green old small large two three man woman
child dog cat bird horse car boat house tree river street table window garden beach city field
sky light sits runs walks stands looks holds plays rides""".split()  # noqa: SIM905
LENGTHS = {"short": (6, 20), "full": (80, 90), "small": (6, 14)}


def shards(kind: str) -> str:
    """Fashion-MNIST, or 256-pixel JPEGs (28-pixel for "small") with distinct captions."""
    folder = cache_folder("benchmarks") / kind
    if kind == "fashion":
        fashion_mnist.write_shards(folder)
        return f"{folder}/train/{{0..11}}.tar"
    if not (folder / "1.tar").exists():
        folder.mkdir(exist_ok=True)
        chance, noise = random.Random(0), np.random.default_rng(0)
        side, count = (28, 8192) if kind == "small" else (256, 512)
        for number in range(2):
            with tarfile.open(folder / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
                for i in range(count):
                    jpeg = io.BytesIO()
                    blobs = Image.fromarray(noise.integers(0, 256, (24, 24, 3), np.uint8))
                    blobs.resize((side, side)).save(jpeg, "jpeg", quality=95)
                    caption = " ".join(chance.choices(WORDS, k=chance.randint(*LENGTHS[kind])))
                    members = {"jpg": jpeg.getvalue(), "txt": caption.encode()}
                    fashion_mnist.add_sample(tar, f"{number}_{i}", members)
    return f"{folder}/{{0..1}}.tar"


def peer_path(*requirements: str) -> str:
    folder = cache_folder("benchmarks") / "-".join(requirements)
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", str(folder)]
        subprocess.run([*pip, *requirements], check=True)
    return str(folder)


def measure(who, model, data, batch, *, steps, workers=1, pieces=1, cores=2, first_core=0) -> dict:
    threads = max(1, cores // workers)
    env = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    flags = ["--model", model, "--train-data", shards(data), "--precision", "fp32", "--epochs", 9]
    flags += ["--batch-size", batch // workers // pieces, "--accum-freq", pieces, "--warmup", 50]
    flags += ["--device", "cpu", "--name", "run", "--save-frequency", 0, "--workers", 1]
    if who == "open_clip":
        peers = [peer_path("webdataset==0.2.86", "pandas")]
        peers += [peer_path("open_clip_torch==3.3.0")] if workers > 1 else []
        env["PYTHONPATH"] = os.pathsep.join(peers)
        flags += ["--dataset-type", "webdataset", "--train-num-samples", batch * (steps + 8)]
        flags += ["--horovod", "--local-loss", "--gather-with-grad"] if workers > 1 else []
    start = [*fashion_mnist.HOROVODRUN, "-np", workers, "--gloo"] if workers > 1 else []
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[first_core:][:cores]))
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        result = Path(scratch, "result.json")
        command = ["taskset", "-c", allowed, *start, sys.executable]
        command += [Path(__file__).with_name("contestant.py"), who, result, steps]
        command += [*flags, "--logs", scratch]
        job = psutil.Popen(list(map(str, command)), env=env, stdout=log, stderr=log)
        deadline = time.monotonic() + 1800
        while not result.exists() and job.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*job.children(recursive=True), job]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        job.wait()
        assert result.exists(), Path(log.name).read_text()
        found = json.loads(result.read_text())
        phases = [x["seconds"] for x in read_records(Path(scratch, "run"), "metrics")][2:]
    seconds = statistics.median(b - a for a, b in itertools.pairwise(found["ends"][1:]))
    found["phases"] = {k: statistics.median(x[k] for x in phases) for k in (phases or [{}])[0]}
    return found | {"seconds": seconds, "rate": batch / seconds}


def against_open_clip(title, *arguments, **options) -> None:
    ours, theirs = (measure(who, *arguments, **options) for who in ("hvdclip", "open_clip"))
    print(
        f"{title}: {ours['rate']:.4g} against {theirs['rate']:.4g} samples/s, "
        f"{ours['rate'] / theirs['rate']:.2f}×; {ours['megabytes']:.0f} against "
        f"{theirs['megabytes']:.0f} MB"
    )


def scaling() -> None:
    rates = []
    for workers in (1, 2):
        found = measure("hvdclip", TINY, "small", 512, steps=16, workers=workers, cores=workers)
        rates.append(found["rate"])
        phases = ", ".join(f"{name} {1000 * x:.0f}" for name, x in found["phases"].items())
        commit = statistics.median(found["commits"])
        print(
            f"{workers} worker(s), a core each: {rates[-1]:.0f} samples/s, "
            f"{rates[-1] / rates[0]:.2f}×; ms a step: {phases}; "
            f"commit {1000 * commit:.1f} ms, {commit / found['seconds']:.2%} of a step"
        )
    # What the machine allows: its two cores may share one physical core or a memory bus.
    with ThreadPoolExecutor() as pool:
        halves = [
            pool.submit(measure, "hvdclip", TINY, "small", 256, steps=24, cores=1, first_core=core)
            for core in (0, 1)
        ]
    ceiling = sum(half.result()["rate"] for half in halves)
    print(f"two unconnected halves at once: {ceiling:.0f} samples/s, {ceiling / rates[0]:.2f}×")


def start_up() -> None:
    for words in (["--help"], ["train", "--help"], ["train", "--bacth-size", "8"]):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            subprocess.run([*fashion_mnist.HVDCLIP, *words], capture_output=True)
            times.append(time.perf_counter() - start)
        print(f"hvdclip {' '.join(words)}: {statistics.median(times):.2f} s")


def clip_loss() -> None:
    script = [sys.executable, Path(__file__).with_name("loss.py")]
    subprocess.run(script, check=True)
    subprocess.run([*script, "--batch", "65536", "--only", "hvdclip", "--repeats", "1"], check=True)


VIT = "ViT-B-32, batch 32"
ROWS = {
    "loss": clip_loss,
    "vit": lambda: against_open_clip(VIT, "ViT-B-32", "short", 32, steps=4),
    "micro-batches": lambda: against_open_clip(
        f"{VIT} in 4", "ViT-B-32", "short", 32, steps=4, pieces=4
    ),
    "full-captions": lambda: against_open_clip(
        f"{VIT}, 77 tokens", "ViT-B-32", "full", 32, steps=4
    ),
    "tiny": lambda: against_open_clip("tiny, batch 256", TINY, "fashion", 256, steps=20),
    "two-workers": lambda: against_open_clip(
        "tiny, 2 workers", TINY, "fashion", 256, steps=20, workers=2
    ),
    "scaling": scaling,
    "start-up": start_up,
}

if __name__ == "__main__":
    for row in sys.argv[1:] or ROWS:
        ROWS[row]()
        sys.stdout.flush()
