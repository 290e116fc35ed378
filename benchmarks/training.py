"""Training speed beside open_clip's own trainer: same model, shards, batch and cores, in turn.

    python benchmarks/training.py [ROW ...]

docs/performance.md gives the method. The peers are installed from PyPI into hvdclip's cache: the
current open_clip, and 3.3.0 for Horovod, which later ones have dropped.
"""

import io
import os
import random
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import fashion_mnist
import numpy as np
from PIL import Image
from turns import PATIENCE, Job, speed_up, take_turns

import hvdclip
from hvdclip.cache import cache_folder

TINY = f"local-dir:{Path(hvdclip.__file__).parent}/models/presets/tiny"
WORDS = """a the of on in with and at by near red blue green old small large two three man woman
child dog cat bird horse car boat house tree river street table window garden beach city field
sky light sits runs walks stands looks holds plays rides""".split()  # noqa: SIM905
LENGTHS = {"short": (6, 20), "full": (80, 90), "small": (6, 14)}
LONG_STEPS = {"warm_up": 3, "turns": 9, "steps": 1}
SHORT_STEPS = {"warm_up": 10, "turns": 15, "steps": 5}
TUNED = ["--opt-kwargs", "fused=True"]
PEERS = {"open_clip": [], "open_clip, tuned": TUNED}
COMPILED = {"open_clip, compiled": [*TUNED, "--torchcompile"]}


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


def job(trainer, model, data, batch, *more, workers=1, pieces=1, cores=(0, 1)) -> Job:
    threads = str(max(1, len(cores) // workers))
    env = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    flags = ["--model", model, "--train-data", shards(data), "--precision", "fp32", "--epochs", 9]
    flags += ["--batch-size", batch // workers // pieces, "--accum-freq", pieces, "--warmup", 50]
    flags += ["--device", "cpu", "--save-frequency", 0, "--workers", 1, *more]
    if trainer == "open_clip":
        peers = [peer_path("webdataset==0.2.86", "pandas")]
        peers += [peer_path("open_clip_torch==3.3.0")] if workers > 1 else []
        env["PYTHONPATH"] = os.pathsep.join(peers)
        flags += ["--dataset-type", "webdataset", "--train-num-samples", batch * 1000]
        flags += ["--horovod", "--local-loss", "--gather-with-grad"] if workers > 1 else []
    allowed = sorted(os.sched_getaffinity(0))
    starter = ["taskset", "-c", ",".join(str(allowed[core]) for core in cores)]
    if workers > 1:  # Gloo would take the wait for a turn for the loss of a worker.
        starter += [*fashion_mnist.HOROVODRUN, "-np", workers, "--gloo"]
        starter += ["--gloo-timeout-seconds", PATIENCE]
    return Job(trainer, flags, starter, env)


def against_open_clip(title, model, data, batch, turns, peers=PEERS, **options) -> None:
    jobs = {"hvdclip": job("hvdclip", model, data, batch, **options)}
    jobs |= {name: job("open_clip", model, data, batch, *x, **options) for name, x in peers.items()}
    seconds = take_turns(list(jobs.values()), **turns)
    print(title)
    for (name, contestant), times in zip(jobs.items(), seconds, strict=True):
        rate, memory = batch / statistics.median(times), contestant.reports[-1]["megabytes"]
        ratio = "" if name == "hvdclip" else f"; hvdclip is {speed_up(seconds[0], times)}"
        print(f"  {name:<19} {rate:7.4g} samples/s, {memory:5.0f} MB{ratio}")


def scaling() -> None:
    jobs = {n: job("hvdclip", TINY, "small", 512, workers=n, cores=range(n)) for n in (1, 2)}
    # What the machine allows: its two cores may share a physical core or a memory bus.
    halves, other = (job("hvdclip", TINY, "small", 256, cores=[core]) for core in (0, 1))
    halves.beside = other
    *seconds, ceiling = take_turns([*jobs.values(), halves], **SHORT_STEPS)
    print(f"tiny, batch 512: two workers on two cores are {speed_up(*seconds[::-1])} one on one")
    print(f"  two unconnected halves are {speed_up(ceiling, seconds[0])}")
    for (workers, contestant), times in zip(jobs.items(), seconds, strict=True):
        step = statistics.median(times)
        commit = statistics.median(x["commit"] for x in contestant.reports[1:])
        spent = [x["seconds"] for x in contestant.records]
        phases = [f"{k} {1000 * statistics.median(x[k] for x in spent):.0f}" for k in spent[0]]
        print(
            f"  {workers}: {512 / step:.0f} samples/s; ms a step: {', '.join(phases)}; "
            f"commit {1000 * commit:.1f} ms, {commit / step:.2%} of a step"
        )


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


def vit(title, data, **options) -> None:
    against_open_clip(f"ViT-B-32, batch 32, {title}", "ViT-B-32", data, 32, LONG_STEPS, **options)


def tiny(title, **options) -> None:
    against_open_clip(f"tiny, batch 256, {title}", TINY, "fashion", 256, SHORT_STEPS, **options)


ROWS = {
    "loss": clip_loss,
    "vit": lambda: vit("6 to 20 words", "short"),
    "compiled": lambda: vit("6 to 20 words", "short", peers=COMPILED),
    "micro-batches": lambda: vit("in 4 micro-batches", "short", pieces=4),
    "full-captions": lambda: vit("77 tokens", "full"),
    "tiny": lambda: tiny("one process"),
    # open_clip 3.3 cannot be tuned.
    "two-workers": lambda: tiny("two workers", workers=2, peers={"open_clip": []}),
    "scaling": scaling,
    "start-up": start_up,
}

if __name__ == "__main__":
    for row in sys.argv[1:] or ROWS:
        ROWS[row]()
        sys.stdout.flush()
