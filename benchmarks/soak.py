"""A soak: `tiny` on three workers under random kills, double kills, drains and freezes.

It prints how long recoveries and joins took, memory and descriptors over time, and the distance
from the weights of an unbroken run in one process. It exits with 1 if those differ.

With --bitwise it trains a smaller model with batch norm in bfloat16, adds storage outages and
suspensions of the whole job, strikes sooner, and requires the unbroken run's SHA-256.

    python benchmarks/soak.py [FAULTS [FOLDER]] [--bitwise]
"""

import argparse
import bisect
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from hvdclip.data.digits import write_digits
from hvdclip.launcher.drill.bits import compare_bits
from hvdclip.runs import checkpoints
from hvdclip.runs.layout import last_record, parse_record, read_backwards, read_records

HVDCLIP = [sys.executable, "-m", "hvdclip"]
SETTINGS = """--model tiny --precision fp64 --global-batch-size 24 --steps 1000000 --lr 2e-5
    --warmup 5 --grad-clip-norm 1 --save-frequency 0 --save-every-steps 100 --device cpu"""
KINDS = {"kill": 70, "double kill": 8, "drain": 14, "freeze": 8}
BITWISE = """--bitwise --precision amp_bf16 --batch-size 6 --lr 2e-4 --check-every-steps 20
    --report-to none"""
BITWISE_KINDS = {"kill": 55, "double kill": 7, "drain": 14, "freeze": 4, "suspension": 8}
BITWISE_KINDS |= {"data outage": 6, "run folder outage": 6}
SMALL_RESNET = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4, "head_width": 32},
    "text_cfg": {"context_length": 12, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 1},
}
HEARTBEAT_TIMEOUT = 4
# The launcher takes workers that die before a heartbeat shows progress for a crash loop.
SHORTEST_LIFE = 1
SIGNALS = {"drain": signal.SIGTERM, "freeze": signal.SIGSTOP}


def working_group(run: Path, since: float) -> list[int]:
    """The workers' pids, if their group formed after `since` and has finished a step."""
    events = (parse_record(line) for _, line in read_backwards(run / "events.jsonl"))
    group = next((x for x in events if x and x["event"] == "workers"), None)
    last = last_record(run, "metrics")
    if not group or not last or not since < group["time"] < last["time"]:
        return []
    return [worker["pid"] for worker in group["workers"]]


def interrupt(kind: str, job: subprocess.Popen, run: Path, seconds: float) -> None:
    """A fault that kills nobody. It returns once a step has followed it."""
    with contextlib.ExitStack() as undo:
        if kind == "suspension":
            root = psutil.Process(job.pid)
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
                    undo.callback(resume, process)
        else:
            folder = run if kind == "run folder outage" else run.parent / "data"
            # Not beside it, where a joiner would look for the files that a table names.
            (far := run.parent / ".outage/far/away").mkdir(parents=True, exist_ok=True)
            undo.callback(folder.rename(far / "gone").rename, folder)
        time.sleep(seconds)
    ended = time.time()
    while last_record(run, "metrics")["time"] < ended:
        assert job.poll() is None and time.time() < ended + 300, "the job has stopped"
        time.sleep(0.05)


def resume(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


def usage(pid: int) -> tuple[int, int]:
    process = psutil.Process(pid)
    return process.memory_info().rss >> 20, process.num_fds()


def strike(job: subprocess.Popen, run: Path, count: int, kinds: dict, gap: float) -> list[dict]:
    chance, faults, since, joined = random.Random(0), [], 0.0, {}
    while len(faults) < count:
        deadline = time.monotonic() + 300
        while len(working_group(run, since)) < 2:
            assert job.poll() is None and time.monotonic() < deadline, "the job has stopped"
            time.sleep(0.05)
        time.sleep(chance.uniform(0, gap))
        if len(pids := working_group(run, since)) < 2:
            continue
        # For the first half one worker is spared, to show what many resets do to it.
        prey = pids[1:] if len(faults) < count // 2 else pids
        now = time.monotonic()
        if not (prey := [x for x in prey if now - joined.setdefault(x, now) > SHORTEST_LIFE]):
            continue
        (kind,) = chance.choices(list(kinds), list(kinds.values()))
        kind = "kill" if kind == "double kill" and min(len(pids) - 1, len(prey)) < 2 else kind
        used = {"launcher": usage(job.pid), "oldest": usage(pids[0]), "size": len(pids)}
        if kind not in KINDS:
            faults.append({"kind": kind, "time": time.time(), **used})
            is_long = chance.random() < 0.1
            interrupt(kind, job, run, HEARTBEAT_TIMEOUT + 1 if is_long else chance.uniform(0.2, 1))
            continue
        since = time.time()
        victims = chance.sample(prey, 2 if kind == "double kill" else 1)
        for pid in victims:
            os.kill(pid, SIGNALS.get(kind, signal.SIGKILL))
        faults.append({"kind": kind, "time": since, **used})
        while set(victims) & set(working_group(run, since) or victims):
            assert job.poll() is None and time.monotonic() < deadline, "the job has stopped"
            time.sleep(0.05)
    return faults


def recoveries(run: Path, times: list[float]) -> list[float]:
    """From each of these times to the first step that a new group finished."""
    groups = [x["time"] for x in read_records(run, "events") if x["event"] == "workers"]
    steps = [x["time"] for x in read_records(run, "metrics")]
    return [steps[bisect.bisect(steps, groups[bisect.bisect(groups, x)])] - x for x in times]


def join_pauses(run: Path) -> list[float]:
    """The time between the steps around each lone join, less the later step's own.

    A join that follows a fault with no step between counts towards that fault's time instead.
    """
    resets = [x["time"] for x in read_records(run, "events") if x["event"] == "workers"]
    return [
        after["time"] - before["time"] - sum(after["seconds"].values())
        for before, after in itertools.pairwise(read_records(run, "metrics"))
        if after["world_size"] > before["world_size"]
        and sum(before["time"] < x < after["time"] for x in resets) == 1
    ]


def summary(seconds: list[float]) -> str:
    return (
        f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s (of {len(seconds)})"
    )


def report(run: Path, faults: list[dict]) -> None:
    print("faults:", dict(Counter(x["kind"] for x in faults)))
    print("workers before each:", dict(Counter(x["size"] for x in faults)))
    for kinds in (["kill", "double kill"], ["drain"], ["freeze"]):
        if seconds := recoveries(run, [x["time"] for x in faults if x["kind"] in kinds]):
            print(f"{kinds[0]} to the next finished step: {summary(seconds)}")
    print("a join pauses the others:", summary(join_pauses(run)))
    events = list(read_records(run, "events"))
    print("most steps redone for one fault:", max(x.get("steps_redone", 0) for x in events))
    print("checks that failed:", sum(x["event"] == "wrong_arithmetic" for x in events))
    print("restarts from a checkpoint:", sum(x["event"] == "resumed" for x in events))
    for who, seen in [("launcher", faults), ("oldest", faults[: len(faults) // 2])]:
        fifth = max(1, len(seen) // 5)
        for column, unit in enumerate(["MB", "descriptors"]):
            peaks = [
                max(x[who][column] for x in seen[i : i + fifth]) for i in range(0, len(seen), fifth)
            ]
            print(f"{who}, most {unit} in each fifth of {len(seen)} faults: {peaks}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("faults", nargs="?", type=int, default=100)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--bitwise", action="store_true")
    options = parser.parse_args()
    folder = Path(options.folder or tempfile.mkdtemp())
    write_digits(folder / "data")
    train = ["train", *SETTINGS.split(), "--train-data", f"{folder}/data/train.csv"]
    kinds, gap = (BITWISE_KINDS, 0.2) if options.bitwise else (KINDS, 2)
    if options.bitwise:
        (folder / "model").mkdir()
        (folder / "model/open_clip_config.json").write_text(json.dumps({"model_cfg": SMALL_RESNET}))
        train += [*BITWISE.split(), "--model", f"local-dir:{folder}/model"]
    train += ["--logs", str(folder), "--name"]
    launch = [*HVDCLIP, "launch", "-np", "3", "--heartbeat-timeout", str(HEARTBEAT_TIMEOUT), "--"]
    with (folder / "soak.log").open("w") as log:
        job = subprocess.Popen([*launch, *train, "soak"], stdout=log, stderr=log)
        try:
            faults = strike(job, folder / "soak", options.faults, kinds, gap)
        finally:
            job.terminate()
            job.wait(120)
        report(folder / "soak", faults)
        steps = [x["step"] for x in read_records(folder / "soak", "metrics")]
        assert steps == list(range(1, len(steps) + 1))
        unbroken = [*HVDCLIP, *train, "unbroken", "--stop-at-step", str(len(steps))]
        subprocess.run(unbroken, stdout=log, stderr=log, check=True, timeout=7200)
    if options.bitwise:
        bits = compare_bits([folder / "soak", folder / "unbroken"])
        print(f"after {len(steps)} steps: {bits}")
        sys.exit(not bits.agree)
    ours, theirs = (
        checkpoints.read_weights(checkpoints.find(folder / x)[0]) for x in ("soak", "unbroken")
    )
    squares = sum((ours[name] - x).square().sum() for name, x in theirs.items())
    distance = float((squares / sum(x.square().sum() for x in theirs.values())).sqrt())
    print(f"after {len(steps)} steps the weights are {distance:.1e} from the unbroken run's")
    sys.exit(distance > 1e-9)


if __name__ == "__main__":
    main()
