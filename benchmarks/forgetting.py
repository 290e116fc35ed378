"""Runs the example of docs/fine-tuning.md, in which a model learns shoes and forgets the rest.

It fails unless the fine-tune warns of that, and some mix of the weights beats the starting model
on shoes and the fine-tuned one on all classes. The data is Debian's `dataset-fashion-mnist`.

    python benchmarks/forgetting.py FOLDER [--only-data]
"""

import argparse
import json
import os
import re
import subprocess
from pathlib import Path

from fashion_mnist import CLASSES, TEMPLATES, load
from PIL import Image

PAGE = Path(__file__).parents[1] / "docs/fine-tuning.md"
SHOES = ("sandal", "sneaker", "ankle boot")
GENERAL_IMAGES = 12_000


def write_class_folders(folder: Path) -> None:
    """The general model's training images are not among the fine-tune's."""
    for split in ("train", "test"):
        for number, (pixels, label) in enumerate(zip(*load(split), strict=True)):
            is_general = split == "test" or number < GENERAL_IMAGES
            is_shoe = CLASSES[label] in SHOES and (split == "test" or not is_general)
            for name in ["fashion"] * is_general + ["shoes"] * is_shoe:
                path = folder / name / split / CLASSES[label] / f"{number}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path)
    (folder / "templates.txt").write_text("\n".join(TEMPLATES))


def run_example(folder: Path) -> str:
    """Returns its output."""
    example = PAGE.read_text().partition("\n## An example")[2].partition("\n## ")[0]
    script = "".join(re.findall(r"(?ms)^```sh\n(hvdclip .*?)^```", example))
    with (folder / "example.log").open("w") as log:
        options = {"cwd": folder, "stdout": log, "stderr": log, "timeout": 1800}
        subprocess.run(["sh", "-exc", script], check=True, **options)
    return Path(log.name).read_text()


def accuracy_by_mix(result: Path) -> dict[float, float]:
    results = json.loads(result.read_text())["results"]
    return {x["interpolate"]: x["metrics"]["acc1"] for x in results}


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only-data", action="store_true", help="leave the commands to you")
    options = parser.parse_args()
    if not (options.folder / "templates.txt").exists():
        write_class_folders(options.folder)
    if options.only_data:
        return
    (warning,) = re.findall(r".*worse than it began.*", run_example(options.folder))
    print(warning)
    shoes, general = (accuracy_by_mix(options.folder / f"{x}.json") for x in ("shoes", "fashion"))
    for mix in shoes:
        print(f"--interpolate {mix}: shoes {shoes[mix]:.1%}, all classes {general[mix]:.1%}")
    assert any(shoes[mix] > shoes[0] and general[mix] > general[1] for mix in shoes)


if __name__ == "__main__":
    main()
