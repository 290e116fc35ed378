"""What a regroup costs as a job grows: real workers with a toy model lose one, and get it back.

    python benchmarks/regroup.py [WORKERS ...]

It counts every request that the launcher receives, heartbeats included, from the kill or the
replacement's start to the new group's first finished step.
"""

import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

from hvdclip.config.launcher import LaunchConfig
from hvdclip.elastic.store_server import StoreHandler
from hvdclip.errors import Interrupted
from hvdclip.launcher.supervisor import Launcher
from hvdclip.runs.layout import last_record, read_records

TRAIN = """-m hvdclip train --model regroup:Towers --train-data regroup:pairs --device cpu
    --global-batch-size 128 --steps 100000 --lr 1e-3 --workers 0 --report-to none
    --save-frequency 0 --name run --logs"""

requests: Counter[str] = Counter()


class Towers(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x, y):
        return self.left(x), self.right(y)


def pairs() -> torch.utils.data.TensorDataset:
    x = torch.randn(4096, 8, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, x.flip(1))


def count_requests() -> None:
    parse = StoreHandler.parse_request

    def counting(handler: StoreHandler) -> bool:
        requests[handler.raw_requestline.split(b"/")[1].decode()] += 1
        return parse(handler)

    StoreHandler.parse_request = counting


def scenario(launcher: Launcher, run: Path, workers: int, found: dict):
    """It takes one turn at each tick of the launcher."""

    def until_a_step(size: int):
        while (last_record(run, "metrics") or {}).get("world_size") != size:
            assert time.monotonic() < deadline, f"no step with {size} workers"
            yield

    def measure(name: str, size: int):
        requests.clear()
        start, generation = time.monotonic(), launcher.roster.generation
        yield from until_a_step(size)
        assert launcher.roster.generation == generation + 1, "it took more than one regroup"
        found[name] = requests.total(), time.monotonic() - start
        print(workers, name, dict(requests), file=sys.stderr)

    deadline = time.monotonic() + 900
    yield from measure("start", workers)
    found["descriptors"] = psutil.Process().num_fds()
    group = [x for x in read_records(run, "events") if x["event"] == "workers"][-1]
    os.kill(group["workers"][workers // 2]["pid"], signal.SIGKILL)
    # Its slot rests for as long as it takes to measure the smaller group.
    is_resting = launcher._pool.failures.is_resting
    launcher._pool.failures.is_resting = lambda _: True
    yield from measure("loss", workers - 1)
    launcher._pool.failures.is_resting = is_resting
    yield from measure("join", workers)
    os.kill(os.getpid(), signal.SIGTERM)


def run_job(workers: int) -> dict:
    found: dict = {}
    with tempfile.TemporaryDirectory() as logs:
        config = LaunchConfig(num_proc=workers, backend="local")
        env = {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}
        launcher = Launcher(config, [*TRAIN.split(), logs], Path(logs, "workers"), env)
        turns = scenario(launcher, Path(logs, "run"), workers, found)
        try:
            launcher.run(lambda: next(turns, None))
        except Interrupted:
            steps = [x["step"] for x in read_records(Path(logs, "run"), "metrics")]
            assert steps == list(range(1, len(steps) + 1))
    return found


def main() -> None:
    count_requests()
    results = {int(x): run_job(int(x)) for x in sys.argv[1:] or (8, 16, 32, 64)}
    print("| workers | requests for a loss | seconds | for a join | seconds | descriptors |")
    for workers, found in results.items():
        cells = " | ".join(f"{found[x][0]} | {found[x][1]:.1f}" for x in ("loss", "join"))
        print(f"| {workers} | {cells} | {found['descriptors']} |")
    first, *_, last = results.values()
    print({x: f"{last[x][0] / first[x][0]:.1f} times the requests" for x in ("loss", "join")})


if __name__ == "__main__":
    main()
