"""ClipLoss, forward and backward, beside open_clip's and beside its own four matrix products.

    python benchmarks/loss.py
    python benchmarks/loss.py --batch 65536 --only hvdclip --repeats 1

Each contestant runs in a new process, in turn. Memory is the peak above the process after its
imports, so it includes the features and their gradients.
"""

import argparse
import multiprocessing
import statistics
import time

import torch
from peak_memory import PeakMemory
from turns import speed_up

CONTESTANTS = ["hvdclip", "products", "open_clip"]


def products(a, b, scale):
    """The loss's matrix products on its own tiles, and nothing else."""
    from hvdclip.losses.tiles import Block

    block = Block(a.detach(), b.detach(), scale.detach())
    for _ in block.sweep(keep=True):
        pass
    block.pull_back(block.sweep(), 1.0)


def load(name):
    if name == "hvdclip":
        from hvdclip import ClipLoss
    elif name == "open_clip":
        from open_clip.loss import ClipLoss
    else:
        return products
    return ClipLoss()


def measure(name, options):
    torch.set_num_threads(options.threads)
    loss_of, memory = load(name), PeakMemory()
    torch.manual_seed(0)
    a, b = (torch.randn(options.batch, options.width) for _ in "ab")
    for x in (a, b.add_(a, alpha=options.likeness)):
        x.div_(x.norm(dim=1, keepdim=True)).requires_grad_()
    scale = torch.tensor(options.scale, requires_grad=True)
    start = time.perf_counter()
    if (loss := loss_of(a, b, scale)) is not None:
        loss.backward()
        loss = loss.item()
    return time.perf_counter() - start, memory.megabytes(), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=16_384)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--scale", type=float, default=1 / 0.07)
    parser.add_argument("--likeness", type=float, default=0.3, help="how much of a is in b")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    options = parser.parse_args()
    runs = {name: [] for name in options.only}
    for name in options.only * options.repeats:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            runs[name].append(pool.apply(measure, (name, options)))
    seconds = {name: statistics.median(run[0] for run in runs[name]) for name in runs}
    for name, results in runs.items():
        peak, loss = max(run[1] for run in results), results[0][2]
        print(
            f"{name:<10} {seconds[name]:6.2f} s {peak:6.0f} MB", f"loss {loss:.6f}" if loss else ""
        )
    if len(runs) == len(CONTESTANTS):
        ours, products, theirs = ([run[0] for run in runs[name]] for name in CONTESTANTS)
        print(f"{speed_up(ours, theirs)} open_clip's speed")
        print(f"{speed_up(products, ours)} the time of its matrix products")


if __name__ == "__main__":
    main()
