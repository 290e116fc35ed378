"""The rate that a job keeps when its workers are killed, as a part of the unbroken rate.

    python benchmarks/replacement.py [ROUNDS]

One job of two workers trains `tiny` on shards of small JPEGs, and the launcher replaces the killed
ones as it would anywhere. Minutes without a kill, with one, and with four take turns, so that a
drift of the machine's speed affects all alike. Each kill strikes rank 0 or rank 1 in turn.
"""

import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from training import TINY, shards

from hvdclip.runs.layout import last_record, read_records

KILLS_A_MINUTE = (0, 1, 4)


def groups(run: Path) -> list[dict]:
    return [x for x in read_records(run, "events") if x["event"] == "workers"]


def strike(run: Path, rounds: int) -> tuple[list[tuple[int, float]], list[float]]:
    """Each minute's number of kills and its start, and the time of each kill."""
    minutes, kills, ranks = [], [], itertools.cycle([0, 1])
    for count in KILLS_A_MINUTE * rounds:
        minutes.append((count, start := time.time()))
        for number in range(count):
            time.sleep(max(0, start + 60 * number / count - time.time()))
            workers = groups(run)[-1]["workers"]
            assert len(workers) == 2, "the last replacement has not joined"
            kills.append(time.time())
            os.kill(workers[next(ranks)]["pid"], signal.SIGKILL)
        time.sleep(start + 60 - time.time())
    return minutes, kills


def report(run: Path, minutes: list[tuple[int, float]], kills: list[float]) -> None:
    steps = list(read_records(run, "metrics"))
    assert [x["step"] for x in steps] == list(range(1, len(steps) + 1))
    assert sum(x["event"] == "recovered" for x in read_records(run, "events")) == len(kills)
    done: dict[int, list[int]] = {count: [] for count in KILLS_A_MINUTE}
    for count, start in minutes:
        done[count].append(sum(start <= x["time"] < start + 60 for x in steps))
    print("| kills a minute | steps in each minute | of the unbroken rate |")
    for count, counted in done.items():
        print(f"| {count} | {counted} | {sum(counted) / sum(done[0]):.1%} |")
    for name, size in [("the next step", 1), ("the replacement's first step", 2)]:
        formed = [x["time"] for x in groups(run) if len(x["workers"]) >= size]
        starts = [next(x for x in formed if x > kill) for kill in kills]
        ends = [next(x["time"] for x in steps if x["time"] > start) for start in starts]
        seconds = statistics.median(end - kill for kill, end in zip(kills, ends, strict=True))
        print(f"from a kill to {name}: median {seconds:.2f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as logs, Path(logs, "job.log").open("w") as log:
        command = [sys.executable, "-m", "hvdclip", "launch", "-np", 2, "--", "train"]
        command += ["--model", TINY, "--train-data", shards("small"), "--device", "cpu"]
        command += ["--global-batch-size", 256, "--batch-size", 256, "--steps", 10**6]
        command += ["--save-frequency", 0, "--logs", logs, "--name", "run"]
        run = Path(logs, "run")
        job = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 300
            while (last_record(run, "metrics") or {"step": 0})["step"] < 50:
                assert job.poll() is None and time.monotonic() < deadline, Path(
                    log.name
                ).read_text()
                time.sleep(0.5)
            minutes, kills = strike(run, int(sys.argv[1]) if sys.argv[1:] else 3)
        finally:
            job.terminate()
            job.wait(120)
        report(run, minutes, kills)


if __name__ == "__main__":
    main()
