"""A tiny CoCa learns Fashion-MNIST on two workers, captions the test pictures, and classifies them
as stills and as H.264 videos in which each drifts by a pixel.

    python benchmarks/captions_and_videos.py [FOLDER]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
from fashion_mnist import CLASSES, HOROVODRUN, HVDCLIP, TEMPLATES, load, write_shards
from PIL import Image

SETTINGS = "--global-batch-size 128 --steps 300 --lr 3e-3 --warmup 30 --wd 0.1 --grad-clip-norm 1"
TESTED = 2000
TEXT = {"context_length": 12, "width": 48, "heads": 3, "layers": 1}
VISION = {"image_size": 28, "patch_size": 7, "layers": 3, "width": 96, "head_width": 32}
POOLER = {"attentional_pool": True, "attn_pooler_heads": 3, "attn_pooler_queries": 8}
MODEL = {
    "model_cfg": {
        "embed_dim": 48,
        "custom_text": True,
        "vision_cfg": VISION | POOLER | {"output_tokens": True},
        "text_cfg": TEXT | {"embed_cls": True, "output_tokens": True},
        "multimodal_cfg": TEXT,
    },
    "preprocess_cfg": {"mean": [0.286] * 3, "std": [0.353] * 3},
}


def write_video(path: Path, pixels: np.ndarray) -> None:
    padded = np.pad(pixels, 1)
    with av.open(path, "w") as output:
        stream = output.add_stream("libx264", rate=8, options={"threads": "1"})
        stream.width = stream.height = 28
        for left in (0, 1, 1, 1, 1, 1, 1, 2):
            frame = Image.fromarray(padded[1:-1, left : left + 28]).convert("RGB")
            output.mux(stream.encode(av.VideoFrame.from_image(frame)))
        output.mux(stream.encode())


def write_tests(folder: Path) -> None:
    """`png.jsonl` and `mp4.jsonl`, with all of a class's captions as references."""
    (folder / "test").mkdir(exist_ok=True)
    pictures, labels = (x[:TESTED] for x in load("test"))
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(folder / f"test/{number}.png")
        write_video(folder / f"test/{number}.mp4", pixels)
    for kind in ("png", "mp4"):
        with (folder / f"{kind}.jsonl").open("w") as file:
            for number, name in enumerate(CLASSES[label] for label in labels):
                row = {"filepath": f"test/{number}.{kind}", "label": name}
                print(json.dumps(row | {"title": [x.format(c=name) for x in TEMPLATES]}), file=file)


def names_its_class(captions: list[dict[str, str]]) -> float:
    """The share of captions that name the right class and no other."""
    names, labels = re.compile(rf"\b(?:{'|'.join(CLASSES)})\b"), load("test")[1][:TESTED]
    pairs = zip(captions, labels, strict=True)
    return np.mean([set(names.findall(x["caption"])) == {CLASSES[label]} for x, label in pairs])


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp()).resolve()
    write_shards(folder / "data")
    write_tests(folder)
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/open_clip_config.json").write_text(json.dumps(MODEL))
    templates = "data/zeroshot_classification_templates.txt"
    tasks = [
        {"task": "zeroshot", "data": "png.jsonl", "templates": templates},
        {"task": "zeroshot", "data": "mp4.jsonl", "templates": templates, "frames": 4, "views": 2},
        {"task": "caption", "data": "png.jsonl"},
        {"task": "caption", "data": "png.jsonl", "beams": 3},
        {"task": "caption", "data": "mp4.jsonl", "frames": 4},
    ]
    (folder / "suite.yaml").write_text(json.dumps(tasks))
    for command in (
        f"train --model local-dir:model --train-data data/train --logs . --name run {SETTINGS}",
        "eval --model run --suite suite.yaml --output out.json",
    ):
        words = [*HOROVODRUN, "-np", "2", "--gloo", *HVDCLIP, *command.split()]
        subprocess.run(["timeout", "3000", *words], cwd=folder, check=True)
    for result in json.loads((folder / "out.json").read_text())["results"][2:]:
        share = names_its_class(json.loads((folder / result["captions_file"]).read_text()))
        print(f"{result['dataset']}, {result['beams']} beam(s): {share:.1%} name the right class")


if __name__ == "__main__":
    main()
