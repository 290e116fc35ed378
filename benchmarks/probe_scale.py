"""A probe at one strength on 200,000 × 512 features of 1,000 classes, beside scikit-learn.

    python benchmarks/probe_scale.py FOLDER [--kinds correlated independent] [--strength 1]
        [--tolerance 1e-4]

The features are made up. `correlated` ones have a falling spectrum, an offset, and families of
similar classes, as a model's do. `independent` ones are noise round each class's centre, on which
scikit-learn needs the fewest iterations. Each side runs in a process of its own, on all cores. Its
time and memory include reading the files and scoring 10,000 test rows, but not its imports.
scikit-learn has the CLIP paper's settings, and stops at its default `--tolerance`.
"""

import argparse
import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from peak_memory import PeakMemory
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import hvdclip
import hvdclip.evaluation.study

WIDTH, CLASSES, TESTED = 512, 1000, 10_000


def write_features(folder: Path, kind: str, rows: int) -> None:
    torch.manual_seed(0)
    labels, centres = torch.randint(CLASSES, (rows + TESTED,)), torch.randn(CLASSES, WIDTH)
    noise = torch.randn(len(labels), WIDTH)
    if kind == "independent":
        vectors = noise + (centres * 4.5 / WIDTH**0.5)[labels]
    else:
        families = torch.randn(CLASSES // 10, WIDTH).repeat_interleave(10, 0)
        vectors = noise + ((8 * families + 3 * centres) / WIDTH**0.5)[labels]
        spectrum = 3 * torch.arange(1, WIDTH + 1) ** -0.5
        rotation = torch.linalg.qr(torch.randn(WIDTH, WIDTH))[0]
        vectors = (vectors * spectrum) @ rotation + torch.randn(WIDTH) / 2
    for split, part in [("train", slice(rows)), ("test", slice(rows, None))]:
        np.save(folder / f"{split}.npy", vectors[part].numpy())
        np.save(folder / f"{split}_labels.npy", labels[part].numpy())


def read(folder: Path, split: str) -> list[np.ndarray]:
    return [np.load(folder / f"{split}{x}.npy") for x in ("", "_labels")]


def ours(folder: Path, strength: float):
    data = {f"{x}_data": folder / f"{x}.npy" for x in ("train", "test")}
    result = hvdclip.probe(**data, strength=strength, knn=0, output=folder / "result.json")
    head = load_file(folder / result["head_file"])
    return result["metrics"]["lp_acc1"], head["output.weight"].numpy(), head["output.bias"].numpy()


def theirs(folder: Path, strength: float, tolerance: float):
    fitted = LogisticRegression(C=1 / strength, max_iter=1000, tol=tolerance)
    fitted.fit(*read(folder, "train"))
    return fitted.score(*read(folder, "test")), fitted.coef_, fitted.intercept_


def measure(side, folder: Path, strength: float):
    memory, start = PeakMemory(), time.perf_counter()
    accuracy, *head = side(folder, strength)
    seconds, megabytes = time.perf_counter() - start, memory.megabytes()
    weight, bias = (torch.tensor(x, dtype=torch.float32) for x in head)
    vectors, labels = map(torch.from_numpy, read(folder, "train"))
    pieces = zip(vectors.split(10_000), labels.split(10_000), strict=True)
    loss = sum(F.cross_entropy(x @ weight.T + bias, y, reduction="sum").item() for x, y in pieces)
    objective = (loss + strength / 2 * weight.square().sum().item()) / len(labels)
    return seconds, megabytes, objective, accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kinds", nargs="+", default=["correlated", "independent"])
    parser.add_argument("--strength", type=float, default=1)
    parser.add_argument("--tolerance", type=float, default=1e-4)
    parser.add_argument("--rows", type=int, default=200_000)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    size = options.rows * WIDTH * 4 / 1e6
    for kind in options.kinds:
        write_features(options.folder, kind, options.rows)
        times, peer = [], functools.partial(theirs, tolerance=options.tolerance)
        for name, side in [("hvdclip", ours), ("scikit-learn", peer)]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                job = pool.submit(measure, side, options.folder, options.strength)
                seconds, megabytes, objective, accuracy = job.result()
            times.append(seconds)
            print(
                f"{kind}, {name}: {seconds:.1f} s, {megabytes:.0f} MB ({megabytes / size:.2f} × "
                f"the features), objective {objective:.5f}, test accuracy {accuracy:.2%}",
                flush=True,
            )
        print(f"{kind}: {times[0] / times[1]:.2f} of scikit-learn's time", flush=True)


if __name__ == "__main__":
    main()
