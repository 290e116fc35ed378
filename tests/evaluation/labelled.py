"""Labelled pictures that a model with random weights tells apart only in part."""

import csv
import json

import numpy as np
from PIL import Image

import hvdclip
from hvdclip.cli.main import main

CLASSES = ["blue", "cyan", "green", "pink", "red", "yellow"]
_COLOURS = [(0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 1), (1, 0, 0), (1, 1, 0)]
SIZES = {"train": 101, "test": 53}


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def write_data(folder):
    """Class folders under `pictures`, with tables, COCO, BEIR and templates beside it."""
    random = np.random.default_rng(0)
    for split, count in SIZES.items():
        rows, tagged = [["filepath", "title", "label"]], [["filepath", "label"]]
        for number in range(count):
            name, colour = CLASSES[number % 6], _COLOURS[number % 6]
            path = f"pictures/{split}/{name}/{number:03}.png"
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            tint = random.normal(80 + 90 * np.array(colour), 28)
            pixels = random.normal(tint, 10, (16, 16, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / path)
            rows.append([path, f"{number} {'very ' * (number % 3)}{name}", name])
            tagged.append(
                [path, json.dumps([x for x, on in zip("rgb", colour, strict=True) if on])]
            )
        write_table(folder / f"{split}.csv", rows)
        write_table(folder / f"{split}_tags.csv", tagged)
    images = [{"id": n, "file_name": row[0]} for n, row in enumerate(rows[1:])]
    captions = [
        {"id": 3 * n + k, "image_id": n, "caption": f"{k} {row[1]}"}
        for n, row in enumerate(rows[1:])
        for k in range(1 + n % 3)
    ]
    (folder / "captions.json").write_text(json.dumps({"images": images, "annotations": captions}))
    # A row for each caption, with the rows of one image far apart.
    captions.sort(key=lambda x: x["caption"][0])
    repeats = [[images[x["image_id"]]["file_name"], x["caption"]] for x in captions]
    write_table(folder / "captions.csv", [["filepath", "title"], *repeats])
    (folder / "beir/qrels").mkdir(parents=True)
    for name, texts in [("queries", [x[1] for x in rows[1:]]), ("corpus", [x[1] for x in repeats])]:
        lines = (json.dumps({"_id": n, "text": text}) + "\n" for n, text in enumerate(texts))
        (folder / f"beir/{name}.jsonl").write_text("".join(lines))
    write_table(folder / "beir/qrels/test.csv", [[n, n, 1 + n % 2] for n in range(len(images))])
    (folder / "templates.txt").write_text("a {c} thing\nsomething {c}\n")


def rows_of(table):
    """With absolute paths, for a table that is written elsewhere."""
    header, *rows = csv.reader(table.read_text().splitlines())
    return [header, *([table.parent / row[0], *row[1:]] for row in rows)]


def command(*words):
    assert main([str(word) for word in words]) == 0


def read_result(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(path.read_text(), parse_constant=refuse)


@hvdclip.register_task("alignment", needs=["captions"])
def alignment(data):
    captions = data.embed_texts([sample.texts[0] for sample in data.samples])
    return {"mean_cosine": (data.vectors * captions).sum(1).mean()}
