"""One epoch of all-MiniLM-L6-v2 on 2,000 WordNet pairs, with each trainer's own defaults.

hvdclip trains in full and with LoRA, and sentence-transformers' trainer with its usual loss. All
are scored by `hvdclip eval` on the same held-out pairs. The peer needs `pip install datasets`.

    python benchmarks/fine_tuning.py [FOLDER] [--seeds 3]
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from fashion_mnist import HVDCLIP
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses
from wordnet import MODEL, score, write_pairs

PAIRS, METRIC = 2000, "nDCG@10"


def train(folder: Path, name: str, seed: int, *flags: str) -> Path:
    run = folder / f"{name}-{seed}"
    words = ["--model", f"hf:{MODEL}", "--train-data", folder / "few.jsonl", "--epochs", 1]
    words += ["--seed", seed, "--logs", folder, "--name", run.name, *flags]
    subprocess.run([*HVDCLIP, "train", *map(str, words)], check=True, capture_output=True)
    return run


def train_peer(folder: Path, pairs: list[dict[str, str]], seed: int) -> Path:
    model, output = SentenceTransformer(MODEL, device="cpu"), folder / f"peer-{seed}"
    arguments = SentenceTransformerTrainingArguments(
        str(output), num_train_epochs=1, seed=seed, save_strategy="no", disable_tqdm=True
    )
    loss = losses.MultipleNegativesRankingLoss(model)
    SentenceTransformerTrainer(model, arguments, Dataset.from_list(pairs), loss=loss).train()
    model.save_pretrained(str(output), create_model_card=False)
    return output


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    folder = Path(options.folder or tempfile.mkdtemp())
    pairs = write_pairs(folder)["train"][:PAIRS]
    (folder / "few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs))
    print(f"before training: {METRIC} {score(folder, f'hf:{MODEL}', METRIC):.4f}", flush=True)
    for name, make in {
        "hvdclip": lambda seed: train(folder, "full", seed),
        "hvdclip, --lora-rank 16": lambda seed: train(folder, "lora", seed, "--lora-rank", "16"),
        "sentence-transformers": lambda seed: train_peer(folder, pairs, seed),
    }.items():
        found = [score(folder, make(seed), METRIC) for seed in range(options.seeds)]
        each = ", ".join(f"{x:.4f}" for x in found)
        print(f"{name}: {statistics.mean(found):.4f} (by seed: {each})", flush=True)


if __name__ == "__main__":
    main()
