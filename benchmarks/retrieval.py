"""Time and memory of retrieval in both directions, on random pairs.

    python benchmarks/retrieval.py [--pairs 100000]

Memory is the peak above the process once it holds the features.
"""

import argparse
import time

import torch
from peak_memory import PeakMemory

from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.tasks.retrieval import rank_both_ways


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    a, b = (torch.randn(options.pairs, options.width) for _ in "ab")
    for x in (a, b.add_(a, alpha=0.2)):
        x.div_(x.norm(dim=1, keepdim=True))
    memory, start = PeakMemory(), time.perf_counter()
    rankings = rank_both_ways(SharedWork(), "", a, b, [1] * options.pairs, torch.device("cpu"))
    print(*(ranking.metrics() for ranking in rankings), sep="\n")
    print(f"{time.perf_counter() - start:.0f} s, {memory.megabytes():.0f} MB beyond the features")
    print(f"the whole matrix would take {options.pairs**2 * 4 / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
