"""The cost of a step and of a regroup on paper, checked on `tiny` and carried to many GPUs.

    python benchmarks/cost_model.py

Operations are counted by torch on rank 0, and bytes on the loopback interface, so no other job
may use that meanwhile.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import fashion_mnist
import open_clip
import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode
from training import TINY, WORDS, shards

from hvdclip.losses.tiles import CPU_TILING, GPU_TILING

# What the projection assumes of one GPU, each a second.
TOWER_OPERATIONS, LOSS_OPERATIONS, LINK_BYTES = 200e12, 40e12, 25e9
# And of TCP: its bytes a second, the seconds of one message, and those of a request to the store.
TCP_BYTES, MESSAGE_SECONDS, REQUEST_SECONDS = 2e9, 25e-6, 0.5e-3
# How often a step waits for a collective, which is twice more on CPUs for the embedding table, and
# a worker's requests for a regroup, as regroup.py counts them.
WAITS, REQUESTS = 9, 7


def forward_operations(config: dict, text_tokens: float) -> float:
    """Of one pair, in the weights' matrix products. A last block runs for one token."""
    vision, text = config["vision_cfg"], config["text_cfg"]
    patches = (vision["image_size"] // vision["patch_size"]) ** 2
    blocks = sum(
        24 * tower["width"] ** 2 * ((tower["layers"] - 1) * tokens + 1)
        for tower, tokens in [(vision, patches + 1), (text, text_tokens)]
    )
    return blocks + 6 * vision["image_size"] ** 2 * vision["width"]


def count_parameters(model: str) -> int:
    with torch.device("meta"):
        return sum(
            x.numel() for x in open_clip.CLIP(**open_clip.get_model_config(model)).parameters()
        )


def step_cost(model: str, text_tokens: float, batch: int, workers: int, limit: int, tiling) -> dict:
    """For one worker."""
    config, parameters = open_clip.get_model_config(model), count_parameters(model)
    share, width, others = batch / workers, config["embed_dim"], (workers - 1) / workers
    products = 3 if share * batch <= tiling.kept_cells else 4
    return {
        "towers": forward_operations(config, text_tokens) * (3 * share + max(0, share - limit)),
        "loss": 2 * products * share * batch * width,
        "features": 8 * batch * width * others,
        "gradients": 8 * parameters * others,
        # Horovod agrees on each collective in a ring, and a small one then goes round it too.
        "messages": WAITS * 4 * (workers - 1),
    }


def regroup_seconds(model: str, workers: int) -> tuple[float, float]:
    """To form a group, and to send weights and AdamW's moments to the joiners."""
    connecting = 2 * 3 * (workers - 1) * MESSAGE_SECONDS  # Pairs connect in turn, in two waves.
    return REQUESTS * workers * REQUEST_SECONDS + connecting, 12 * count_parameters(
        model
    ) / TCP_BYTES


def count_as_worker(result: str) -> None:
    from hvdclip.cli.main import run
    from hvdclip.distributed.horovod import group as collectives
    from hvdclip.training.step import TrainStep

    step, counts, waits = TrainStep.step, [], []
    wait = collectives.await_handle
    collectives.await_handle = lambda handle, name: (waits.append(name), wait(handle, name))
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}

    def counted(self, group, *arguments, **options):
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            # It tells modules apart by global hooks, for which the fast path would step aside.
            counter.mod_tracker.__exit__()
            outcome = step(self, group, *arguments, **options)
        sent = psutil.net_io_counters(True)["lo"].bytes_sent
        counts.append([counter.get_total_flops(), sent, len(set(waits))])
        waits.clear()
        if group.rank == 0:
            Path(result).write_text(json.dumps(counts))
        return outcome

    TrainStep.step = counted
    del sys.argv[1]
    run()


def check(workers: int, batch: int = 510, limit: int = 170) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        command = [*fashion_mnist.HOROVODRUN, "-np", workers, "--gloo", sys.executable, __file__]
        command += [f"{scratch}/counts", "train", "--model", TINY, "--steps", 4, "--logs", scratch]
        command += ["--train-data", shards("small"), "--device", "cpu"]
        command += ["--global-batch-size", batch, "--batch-size", limit]
        subprocess.run(list(map(str, command)), check=True, capture_output=True, timeout=600)
        operations, sent, waits = zip(*json.loads(Path(scratch, "counts").read_text()), strict=True)
    # Of ten words and two marks, a micro-batch shares the first mark and its first words.
    paper = step_cost(TINY, 10 + len(WORDS) / limit, batch, workers, limit, CPU_TILING)
    # CPU workers send one number for each row of the embedding table, and the rows in use.
    text = open_clip.get_model_config(TINY)["text_cfg"]
    unsent = (text["vocab_size"] - len(WORDS) - 2) * text["width"] - text["vocab_size"]
    paper["gradients"] -= 8 * unsent * (workers - 1) / workers
    print(
        f"| {workers} | {(paper['towers'] + paper['loss']) / 1e9:.1f} "
        f"| {statistics.mean(operations) / 1e9:.1f} "
        f"| {(paper['features'] + paper['gradients']) / 1e6:.1f} "
        f"| {(sent[-1] - sent[0]) / (len(sent) - 1) / workers / 1e6:.1f} | {waits[-1]} |"
    )


def project(workers: int, batch: int = 32_768, limit: int = 512) -> None:
    cost = step_cost("ViT-B-32", 15, batch, workers, limit, GPU_TILING)
    speeds = [TOWER_OPERATIONS, LOSS_OPERATIONS, LINK_BYTES, LINK_BYTES, 1 / MESSAGE_SECONDS]
    seconds = [amount / speed for amount, speed in zip(cost.values(), speeds, strict=True)]
    cells = " | ".join(f"{1000 * x:.1f}" for x in seconds)
    forming, sending = regroup_seconds("ViT-B-32", workers)
    rate = round(batch / sum(seconds), -3)
    print(f"| {workers:,} | {cells} | {rate:,.0f} | {forming:.2f} | {forming + sending:.2f} |")


def main() -> None:
    print("| workers | GFLOP on paper | counted | MB sent on paper | counted | waits |")
    for workers in (1, 2, 3):
        check(workers)
    print(
        "| GPUs | ms: towers | loss | features | gradients | latency | samples/s | s: loss | join |"
    )
    for workers in (8, 64, 256, 1024):
        project(workers)


if __name__ == "__main__":
    count_as_worker(sys.argv[1]) if sys.argv[1:] else main()
