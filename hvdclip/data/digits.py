"""scikit-learn's handwritten digits as captioned images, for the demo."""

from __future__ import annotations

import csv
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TEMPLATES = ("a handwritten {c}.", "the digit {c}.", "a scan of the number {c}.")


def write_digits(folder: Path) -> None:
    """Writes `train.csv` with captions and labels, and every fifth image to `test.csv`."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    tables: dict[str, list[list[str]]] = {"train": [], "test": []}
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        # The paths enter the data's fingerprint, which an unfinished demo is held to.
        path = f"pictures/{number:04d}.png"
        image = Image.fromarray(np.uint8(pixels * 255 / 16))
        image.resize((28, 28), Image.Resampling.BICUBIC).save(folder / path)
        caption = TEMPLATES[number % len(TEMPLATES)].format(c=NAMES[label])
        tables["train" if number % 5 else "test"].append([path, caption, NAMES[label]])
    for name, rows in tables.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["filepath", "title", "label"], *rows])
    (folder / "templates.txt").write_text("\n".join(TEMPLATES) + "\n")
