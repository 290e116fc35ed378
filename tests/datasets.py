"""Small data sets and models for jobs that must start and step quickly."""

import csv
import json

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


def write_pairs(folder, count=230):
    """A table of noisy coloured pictures, with captions of unequal length that often repeat."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    rows = [["filepath", "title"]]
    for number in range(count):
        name, colour = list(COLOURS.items())[number % 3]
        pixels = np.clip(random.normal(colour, 60, (20, 24, 3)), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        rows.append([f"{number}.png", f"a {'very ' * (number % 4)}{name} thing, {number % 7}"])
    with (folder / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "pairs.csv"


def write_model(folder, vision=None, text=None, **more):
    """The `--model` of an open_clip model that is a fraction of `tiny`."""
    vision_cfg = {"image_size": 16, "patch_size": 8, "layers": 2, "width": 32, "head_width": 16}
    text_cfg = {"context_length": 12, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 2}
    config = {
        "embed_dim": 16,
        "vision_cfg": vision_cfg | (vision or {}),
        "text_cfg": text_cfg | (text or {}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config | more}))
    return f"local-dir:{folder}"
