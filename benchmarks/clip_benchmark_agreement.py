"""`hvdclip eval` beside the clip_benchmark package's own evaluation of the same features.

    pip install --no-deps --target PEERS clip_benchmark
    PYTHONPATH=PEERS python benchmarks/clip_benchmark_agreement.py FOLDER/unbroken FOLDER

FOLDER is that of benchmarks/fashion_mnist.py. Its captions repeat, and the two tools break ties
differently, so retrieval is compared on noisy copies of the pictures' features instead.
"""

import argparse
import json
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from clip_benchmark.metrics import zeroshot_classification, zeroshot_retrieval
from fashion_features import embed
from fashion_mnist import CLASSES, TEMPLATES
from torch.utils.data import DataLoader, TensorDataset

from hvdclip.cli.main import main as hvdclip
from hvdclip.config.model import ModelConfig
from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.tasks.retrieval import rank_both_ways
from hvdclip.models.registry import build_model


class Given:
    """A model whose inputs are already features."""

    def __init__(self, encode_text):
        self.encode_text = encode_text

    def encode_image(self, features):
        return features


def zeroshot(model, folder, arrays):
    output = Path(folder, "zeroshot.json")
    flags = ["--model", model, "--data", Path(folder, "data"), "--output", output]
    hvdclip(["eval", "--task", "zeroshot", *map(str, flags), "--batch-size", "256"])
    built = build_model(ModelConfig(model=model))
    pictures = TensorDataset(arrays["features"], arrays["labels"])
    pictures.classes = CLASSES
    peer = Given(built.network.eval().encode_text)
    # Its `accuracy` calls float() on an array of one element, which NumPy 2.4 refuses.
    with mock.patch.object(zeroshot_classification, "float", lambda x: x.item(), create=True):
        theirs = zeroshot_classification.evaluate(
            peer, DataLoader(pictures, 500), built.b.tokenizer, CLASSES, TEMPLATES, "cpu", amp=False
        )
    return json.loads(output.read_text())["metrics"], theirs


def retrieval(a):
    torch.manual_seed(0)
    counts = [1 + row % 5 for row in range(len(a))]
    b = a.repeat_interleave(torch.tensor(counts), dim=0)
    b = F.normalize(b + 0.1 * torch.randn_like(b))
    rankings = rank_both_ways(SharedWork(), "", a, b, counts, torch.device("cpu"))
    ours = {
        f"{found}_retrieval_recall@{k}": ranking.metrics()[f"R@{k}"]
        for found, ranking in zip(["text", "image"], rankings, strict=True)
        for k in (1, 5, 10)
    }
    batches = [(a, [rows.tolist() for rows in torch.arange(len(b)).split(counts)])]
    peer = Given(lambda rows: b[rows])
    theirs = zeroshot_retrieval.evaluate(peer, batches, torch.tensor, "cpu", False, [1, 5, 10])
    return ours, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("folder")
    options = parser.parse_args()
    arrays = embed(options.model, options.folder, "test", "projected")
    results = [
        zeroshot(options.model, options.folder, arrays),
        retrieval(arrays["features"][:1000]),
    ]
    gaps = []
    for ours, theirs in results:
        for name, value in theirs.items():
            print(f"{name:<28} {ours[name]:.6f}  clip_benchmark {value:.6f}")
            gaps.append(abs(ours[name] - value))
    print(f"the largest difference is {max(gaps):.1e}")


if __name__ == "__main__":
    main()
