"""A tiny text encoder with dropout, and tables for it."""

import json
from random import Random

import torch
import transformers

WORDS = [f"{first}{second}" for first in "bdfgklm" for second in ("an", "el", "ik", "op", "us")]


def write_encoder(folder, kind="bert", **settings):
    """A plain transformers folder."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", "passage", ":", *WORDS]
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 24, "max_position_embeddings": 160, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(vocabulary), **sizes | settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.BertTokenizer({x: n for n, x in enumerate(vocabulary)}).save_pretrained(folder)
    return folder


def sentence(random, longest=9):
    return " ".join(random.choices(WORDS, k=random.randint(2, longest)))


def triplets(count, seed=0):
    """A positive shares words with its anchor, and rows have 0, 1 and 3 negatives."""
    random = Random(seed)
    for number in range(count):
        anchor = sentence(random, 60 if number % 11 == 0 else 9)
        positive = " ".join([*anchor.split()[:2], *random.choices(WORDS, k=number % 3 + 1)])
        yield anchor, positive, [sentence(random) for _ in range((0, 1, 3)[number % 3])]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_tables(folder, count=48):
    rows = list(triplets(count))
    tables = {
        "ragged": [{"query": a, "response": b, "rejected_response": c} for a, b, c in rows],
        "pairs": [{"anchor": a, "positive": b} for a, b, _ in rows],
        "binary": [{"s1": a, "s2": c[0] if c else b, "label": int(not c)} for a, b, c in rows],
        "scored": [{"s1": a, "s2": b, "score": n % 6} for n, (a, b, _) in enumerate(rows)],
    }
    return {name: write_lines(folder / f"{name}.jsonl", x) for name, x in tables.items()}


class Triplet(torch.nn.Module):
    """A user's loss, written for one process."""

    def __init__(self, margin=0.5):
        super().__init__()
        self.margin = margin

    def forward(self, a, b, negatives):
        hardest = (a @ negatives.T).amax(1)
        return (self.margin + hardest - (a * b).sum(1)).relu().mean()
