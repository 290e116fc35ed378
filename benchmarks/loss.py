"""ClipLoss, forward and backward, beside open_clip's and beside its own four matrix products.

    python benchmarks/loss.py
    python benchmarks/loss.py --batch 65536 --only hvdclip --repeats 1
    python benchmarks/loss.py --only hvdclip few_duplicates many_duplicates

Each contestant has a new process, and they take turns of a quarter of a second, since a shared
machine's speed drifts within one call. Memory is the peak above the process after its imports, so
it includes the features and their gradients. The products take whichever size of tile is fastest
for them, and compiled open_clip is timed on its second call. With few duplicates, one pair in a
hundred repeats a file and one a caption. With many, each file has five pairs and there are 30
captions.
"""

import argparse
import functools
import statistics

import torch
from peak_memory import PeakMemory
from turns import calls_in_turns, speed_up

MASKED = ["few_duplicates", "many_duplicates"]
CONTESTANTS = ["hvdclip", *MASKED, "products", "open_clip", "compiled_open_clip"]
SIDES = [512, 1024, 2048, 4096]


def products(a, b, scale):
    """The loss's matrix products, and nothing else."""
    from hvdclip.losses.tiles import Block

    block = Block(a.detach(), b.detach(), scale.detach())
    for _ in block.sweep(keep=True):
        pass
    block.pull_back(block.sweep(), 1.0)


def repeating_ids(batch, distinct):
    return (torch.arange(batch) % distinct)[torch.randperm(batch)]


def load(name, side, batch):
    if name in MASKED:
        from hvdclip import ClipLoss

        distinct = [batch - batch // 100] * 2 if name == "few_duplicates" else [batch // 5, 30]
        a_ids, b_ids = (repeating_ids(batch, max(x, 1)) for x in distinct)
        return functools.partial(ClipLoss(), a_ids=a_ids, b_ids=b_ids)
    if name == "products":
        from hvdclip.losses import tiles

        tiles.CPU_TILING = tiles.Tiling(side, tiles.CPU_TILING.kept_cells)
        return products
    if name == "hvdclip":
        from hvdclip import ClipLoss
    else:
        from open_clip.loss import ClipLoss
    return torch.compile(ClipLoss()) if name == "compiled_open_clip" else ClipLoss()


def prepare(name, options, side):
    """The call to time, which gives its peak memory and the loss."""
    torch.set_num_threads(options.threads)
    loss_of = load(name, side, options.batch)
    if name == "compiled_open_clip":
        forward_and_backward(loss_of, *inputs(options))
    memory, arguments = PeakMemory(), inputs(options)

    def call():
        loss = forward_and_backward(loss_of, *arguments)
        return memory.megabytes(), loss

    return call


def inputs(options):
    torch.manual_seed(0)
    a, b = (torch.randn(options.batch, options.width) for _ in "ab")
    for x in (a, b.add_(a, alpha=options.likeness)):
        x.div_(x.norm(dim=1, keepdim=True)).requires_grad_()
    return a, b, torch.tensor(options.scale, requires_grad=True)


def forward_and_backward(loss_of, a, b, scale):
    if (loss := loss_of(a, b, scale)) is None:
        return None
    loss.backward()
    return loss.item()


def one_round(options, contestants):
    """The seconds, peak memory and loss of each name with its side of a tile."""
    calls = [functools.partial(prepare, name, options, side) for name, side in contestants]
    return [(seconds, *result) for seconds, result in calls_in_turns(calls)]


def best_side(options):
    results = one_round(options, [("products", side) for side in SIDES])
    side = min(zip(results, SIDES, strict=True))[1]
    print(f"The products are fastest in tiles of side {side}.")
    return side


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
    side = best_side(options) if "products" in options.only else None
    rounds = [one_round(options, [(x, side) for x in options.only]) for _ in range(options.repeats)]
    runs = dict(zip(options.only, zip(*rounds, strict=True), strict=True))
    seconds = {name: [run[0] for run in runs[name]] for name in runs}
    for name, results in runs.items():
        peak, loss = max(run[1] for run in results), results[0][2]
        figures = f"{name:<18} {statistics.median(seconds[name]):6.2f} s {peak:6.0f} MB"
        print(figures, f"loss {loss:.6f}" if loss else "")
    if ours := seconds.pop("hvdclip", None):
        for name, theirs in seconds.items():
            if name == "products":
                print(f"{speed_up(theirs, ours)} the time of its matrix products")
            elif name in MASKED:
                print(f"{speed_up(ours, theirs)} its own time with {name.replace('_', ' ')}")
            else:
                print(f"{speed_up(ours, theirs)} the speed of {name}")


if __name__ == "__main__":
    main()
