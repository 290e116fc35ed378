"""The main job on real data: one epoch of `tiny` on Fashion-MNIST under horovodrun.

It runs once unbroken and once as an elastic job that loses rank 0, and prints the prompted top-1
accuracy of each on the 10,000 test pictures. The data is Debian's `dataset-fashion-mnist`
(Xiao, Rasul and Vollgraf, Zalando Research, 2017).

    python benchmarks/fashion_mnist.py [FOLDER] [--unbroken] [--at-least 0.81]
"""

import argparse
import gzip
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from hvdclip.runs.layout import last_record, read_records

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
CLASSES = "t-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot".split(",")  # noqa: SIM905
TEMPLATES = ["a photo of a {c}.", "a picture of a {c}.", "a grey {c} on black.", "a {c}."]
SETTINGS = "--model tiny --global-batch-size 256 --epochs 1 --lr 1e-3 --warmup 50 --wd 0.1"
HVDCLIP = [sys.executable, "-m", "hvdclip"]
HOROVODRUN = [sys.executable, "-m", "horovod.runner.launch"]


def load(split: str) -> tuple[np.ndarray, np.ndarray]:
    """uint8 [n, 28, 28] pictures and their labels."""
    prefix = "train" if split == "train" else "t10k"
    pictures, labels = (
        gzip.decompress((DEBIAN / f"{prefix}-{name}-ubyte.gz").read_bytes())
        for name in ("images-idx3", "labels-idx1")
    )
    pixels = np.frombuffer(pictures, np.uint8, offset=16).reshape(-1, 28, 28)
    return pixels, np.frombuffer(labels, np.uint8, offset=8)


def add_sample(tar: tarfile.TarFile, key: str, members: dict[str, bytes]) -> None:
    for extension, content in members.items():
        member = tarfile.TarInfo(f"{key}.{extension}")
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))


def write_shards(folder: Path) -> None:
    """CLIP_benchmark's layout, with a caption beside each label. Does nothing the second time."""
    if (folder / "classnames.txt").exists():
        return
    for split in ("train", "test"):
        pictures, labels = load(split)
        (folder / split).mkdir(parents=True, exist_ok=True)
        shards = np.split(np.arange(len(labels)), len(labels) // 5000)
        for number, ids in enumerate(shards):
            with tarfile.open(
                folder / split / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT
            ) as tar:
                for i in ids:
                    png = io.BytesIO()
                    Image.fromarray(pictures[i]).save(png, "png")
                    caption = TEMPLATES[i % len(TEMPLATES)].format(c=CLASSES[labels[i]])
                    members = {
                        "png": png.getvalue(),
                        "txt": caption.encode(),
                        "cls": b"%d" % labels[i],
                    }
                    add_sample(tar, f"{i:05d}", members)
        (folder / split / "nshards.txt").write_text(str(len(shards)))
    (folder / "zeroshot_classification_templates.txt").write_text("\n".join(TEMPLATES))
    (folder / "classnames.txt").write_text("\n".join(CLASSES))


def train(data: Path, run: Path, *, lose_a_worker: bool) -> None:
    hosts = ["--min-np", "1", "-H", "localhost:1,127.0.0.1:1", "--network-interface", "lo"]
    command = [*HOROVODRUN, "-np", "2", *(hosts if lose_a_worker else []), *HVDCLIP, "train"]
    command += [*SETTINGS.split(), "--batch-size", "256", "--train-data", str(data / "train")]
    command += ["--logs", str(run.parent), "--name", run.name]
    with run.with_suffix(".log").open("w") as log:
        job = subprocess.Popen(["timeout", "1800", *command], stdout=log, stderr=log)
        while lose_a_worker and job.poll() is None:
            if (last_record(run, "metrics") or {"step": 0})["step"] >= 150:
                os.kill(next(read_records(run, "events"))["workers"][0]["pid"], signal.SIGKILL)
                break
            time.sleep(0.1)
        assert job.wait() == 0, f"see {log.name}"
    sizes = {record["world_size"] for record in read_records(run, "metrics")}
    assert sizes == ({1, 2} if lose_a_worker else {2}), sizes


def accuracy(data: Path, run: Path) -> float:
    result = run.with_suffix(".json")
    flags = ["--model", run, "--task", "zeroshot", "--data", data, "--output", result]
    subprocess.run([*HVDCLIP, "eval", *map(str, flags)], check=True, capture_output=True)
    return json.loads(result.read_text())["metrics"]["acc1"]


def main() -> None:
    os.environ.update(
        OMP_NUM_THREADS="1", OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1"
    )
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--unbroken", action="store_true", help="leave out the run with a kill")
    parser.add_argument("--at-least", type=float, default=0, help="fail below this accuracy")
    options = parser.parse_args()
    folder = Path(options.folder or tempfile.mkdtemp())
    write_shards(folder / "data")
    for name, lose_a_worker in [("unbroken", False), ("rank-0-killed", True)][
        : 2 - options.unbroken
    ]:
        train(folder / "data", folder / name, lose_a_worker=lose_a_worker)
        top1 = accuracy(folder / "data", folder / name)
        print(f"{name}: top-1 {top1:.1%}", flush=True)
        if top1 < options.at_least:
            sys.exit(f"That is below {options.at_least:.1%}.")


if __name__ == "__main__":
    main()
