"""A published SigLIP under `hvdclip eval`, and a few steps of fine-tuning it.

Zero-shot accuracy is on Fashion-MNIST's first 300 test pictures, where transformers itself scores
68.7%. The fine-tuning repeats one batch, a training picture of each class, so its losses compare.
It downloads 813 MB.

    python benchmarks/siglip.py [FOLDER]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from fashion_mnist import CLASSES, HVDCLIP, load
from PIL import Image

from hvdclip.runs.layout import read_records

MODEL = "hf:google/siglip-base-patch16-224"
TEMPLATE = "a photo of a {c}."
SETTINGS = "--siglip --global-batch-size 10 --steps 4 --lr 2e-6 --warmup 0 --lr-scheduler const"


def write_table(folder: Path, split: str, column: str, template: str) -> Path:
    pictures, labels = load(split)
    chosen = range(300) if split == "test" else [list(labels).index(x) for x in range(10)]
    rows = [f"filepath,{column}"]
    for number in chosen:
        Image.fromarray(pictures[number]).save(folder / f"{split}-{number}.png")
        rows.append(f"{split}-{number}.png,{template.format(c=CLASSES[labels[number]])}")
    (folder / f"{split}.csv").write_text("\n".join(rows))
    return folder / f"{split}.csv"


def hvdclip(*words: object) -> None:
    subprocess.run([*HVDCLIP, *map(str, words)], check=True)


def main() -> None:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
    folder.mkdir(exist_ok=True)
    (templates := folder / "templates.txt").write_text(TEMPLATE)
    test, result = write_table(folder, "test", "label", "{c}"), folder / "zeroshot.json"
    task = ["--task", "zeroshot", "--data", test, "--templates", templates, "--batch-size", 10]
    hvdclip("eval", "--model", MODEL, *task, "--output", result)
    print(f"zero-shot top-1: {json.loads(result.read_text())['metrics']['acc1']:.1%}", flush=True)

    data = ["--train-data", write_table(folder, "train", "title", TEMPLATE)]
    data += ["--aug-cfg", "scale=(1, 1)", "ratio=(1, 1)"]
    place = ["--logs", folder, "--name", "tuned", "--save-frequency", 0]
    hvdclip("train", "--model", MODEL, *SETTINGS.split(), *data, *place)
    print("losses:", *(f"{x['loss']:.3f}" for x in read_records(folder / "tuned", "metrics")))
    hvdclip("export", folder / "tuned", "--output", Path(tempfile.mkdtemp(dir=folder)))


if __name__ == "__main__":
    main()
