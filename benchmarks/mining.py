"""Compares `hvdclip mine` with sentence-transformers' `mine_hard_negatives` on WordNet pairs.

The peer is given hvdclip's vectors of all-MiniLM-L6-v2, and needs `pip install datasets`. Where two
lists differ, the script prints how far apart the cosines of their negatives are.

    python benchmarks/mining.py [FOLDER] [--pairs 5000]
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import mine_hard_negatives
from wordnet import MODEL, write_pairs

import hvdclip

NEGATIVES = 5
SETTINGS = [
    {},
    {"range_min": 10, "range_max": 50},
    {"relative_margin": 0.05},
    {"range_min": 2, "range_max": 100, "absolute_margin": 0.1, "max_score": 0.5, "min_score": 0.2},
]

Negatives = dict[str, list[str]]


def mine(data: Path, settings: dict[str, float]) -> Negatives:
    output = data.with_name("mined.jsonl")
    hvdclip.mine(model=f"hf:{MODEL}", data=data, negatives=NEGATIVES, output=output, **settings)
    return {x["anchor"]: x["negatives"] for x in map(json.loads, output.read_text().splitlines())}


def mine_with_peer(
    pairs: list[dict[str, str]], vectors: dict[str, torch.Tensor], settings: dict[str, float]
) -> Negatives:
    def encode(texts: list[str], **_: object):
        return torch.stack([vectors[x] for x in texts]).numpy()

    model = SentenceTransformer(MODEL, device="cpu")
    model.encode_query = model.encode_document = encode
    triplets = mine_hard_negatives(
        Dataset.from_list(pairs), model, num_negatives=NEGATIVES, verbose=False, **settings
    )
    found = defaultdict(dict)
    for row in triplets:
        found[row["query"]][row["negative"]] = None
    return {anchor: list(negatives) for anchor, negatives in found.items()}


def compare(ours: Negatives, theirs: Negatives, vectors: dict[str, torch.Tensor]) -> str:
    assert theirs.keys() <= ours.keys()
    other = [x for x in ours if ours[x] != theirs.get(x, [])]
    gap = 0.0
    for anchor in other:
        for mine, peers in zip(ours[anchor], theirs[anchor], strict=True):
            gap = max(gap, abs(float(vectors[anchor] @ (vectors[mine] - vectors[peers]))))
    return (
        f"{len(ours) - len(other):,} of {len(ours):,} anchors have the same list, "
        f"{sum(map(len, ours.values())):,} negatives in all, largest difference in cosine {gap:.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", nargs="?", type=Path, default=Path(tempfile.mkdtemp()))
    parser.add_argument("--pairs", type=int, default=5000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    pairs = write_pairs(arguments.folder)["train"][: arguments.pairs]
    data = arguments.folder / "pairs.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in pairs))
    # This model has no prompts, so a text has one vector on either side.
    texts = sorted({text for row in pairs for text in row.values()}, key=lambda x: (len(x), x))
    vectors = dict(zip(texts, hvdclip.load_model(f"hf:{MODEL}").encode_text(texts), strict=True))
    for settings in SETTINGS:
        ours, theirs = mine(data, settings), mine_with_peer(pairs, vectors, settings)
        print(f"{settings}: {compare(ours, theirs, vectors)}", flush=True)


if __name__ == "__main__":
    main()
