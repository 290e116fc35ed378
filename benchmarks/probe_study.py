"""The recipe probe-study.yaml on Fashion-MNIST: in one process, and as a job that loses a worker.

    python benchmarks/probe_study.py FOLDER [--train 60000] [--test 10000]

It fails unless both print the same table, and counts how often an image is decoded. The data is
Debian's `dataset-fashion-mnist` (Xiao, Rasul and Vollgraf, Zalando Research, 2017).
"""

import argparse
import os
import signal
import subprocess
import time
from pathlib import Path

from fashion_mnist import CLASSES, HVDCLIP, load
from PIL import Image

RECIPE = Path(__file__).parents[1] / "launch/recipes/probe-study.yaml"
MODELS = 3
# Every Python process of a job imports it, and notes its id for each file that Pillow opens.
COUNTER = """
import os
from PIL import Image

def counted(*arguments, open_image=Image.open, **options):
    with open("decoded", "a") as file:
        file.write(f"{os.getpid():9}\\n")
    return open_image(*arguments, **options)

Image.open = counted
"""
LINE = 10


def write_folders(folder: Path, sizes: dict[str, int]) -> None:
    for split, size in sizes.items():
        for number, (pixels, label) in enumerate(
            zip(*(x[:size] for x in load(split)), strict=True)
        ):
            (folder / split / CLASSES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / split / CLASSES[label] / f"{number:05}.png")


def study(folder: Path, start: list[str], kill_at: int | None = None) -> tuple[str, int]:
    """The table, and how many images were decoded."""
    decoded, log = folder / "decoded", folder / "log"
    decoded.write_text("")
    env = {"HVDCLIP_CACHE": str(folder / "cache"), "PYTHONPATH": str(folder.parent / "site")}
    command = ["timeout", "7200", *HVDCLIP, *start, "probe", "--config", str(RECIPE)]
    with log.open("a") as file:
        job = subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=file, stderr=file)
        while kill_at and job.poll() is None:
            if decoded.stat().st_size >= LINE * kill_at:
                os.kill(int(decoded.read_text().split()[kill_at - 1]), signal.SIGKILL)
                kill_at = None
            time.sleep(0.1)
        assert job.wait() == 0 and not kill_at, f"see {log}"
    lines = log.read_text().splitlines()
    title = max(at for at, line in enumerate(lines) if "linear_probe, with" in line)
    return "\n".join(lines[title : title + 2 + 3 * MODELS]), decoded.stat().st_size // LINE


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=60_000)
    parser.add_argument("--test", type=int, default=10_000)
    options = parser.parse_args()
    top, images = options.folder.resolve(), options.train + options.test
    write_folders(top / "data", {"train": options.train, "test": options.test})
    for name in ("site", "alone", "job"):
        (top / name).mkdir()
        (top / name / "fashion-mnist").symlink_to(top / "data")
    (top / "site/sitecustomize.py").write_text(COUNTER)
    launch, tables = ["launch", "-np", "2", "--"], set()
    for name, folder, start, kill_at in [
        ("two workers, one killed", "job", launch, images * 3 // 2),
        ("the same command again", "job", launch, None),
        ("one process", "alone", [], None),
    ]:
        table, decoded = study(top / folder, start, kill_at)
        print(f"{name}: {decoded:,} decodings for {MODELS} models of {images:,} images", flush=True)
        tables.add(table)
    print(*tables, sep="\n\n")
    assert len(tables) == 1, "the tables differ"


if __name__ == "__main__":
    main()
