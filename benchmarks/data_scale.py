"""How start-up, memory and finding a batch depend on the number of samples.

    python benchmarks/data_scale.py --folder /tmp/scale

The shards are links to one tar of 10,000 samples, each indexed by itself. Indexing 10M samples
takes minutes and 600 MB, so `--folder` keeps them for the next run. A warm start is a new process
that imports the data layer, opens the shards and loads a batch; its private memory (USS) is read
after 50 more batches.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import time
import timeit
from pathlib import Path

import psutil
from PIL import Image

from hvdclip.config.data import ReadConfig
from hvdclip.data.images import PrepareImage
from hvdclip.data.loader import Loader
from hvdclip.data.opening import open_source
from hvdclip.data.order import Order

SHARD, BATCH = 10_000, 256


def link_shards(folder, count):
    original = folder / "original"
    if not original.exists():
        Image.new("RGB", (16, 16)).save(jpeg := io.BytesIO(), "JPEG")
        with tarfile.open(original, "w") as archive:
            for number in range(SHARD):
                for suffix, content in [("jpg", jpeg.getvalue()), ("txt", b"sample %d" % number)]:
                    member = tarfile.TarInfo(f"{number:09d}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    for number in range(count):
        if not (link := folder / f"{number:05d}.tar").exists():
            link.symlink_to(original)
    return f"{folder}/{{00000..{count - 1:05d}}}.tar"


def be_a_worker(shards, launched):
    began = time.time()
    source = open_source(shards, ReadConfig())
    opening = time.time() - began
    order = Order(source, seed=0, batch_size=BATCH)
    with Loader(source, PrepareImage((16, 16)), workers=1) as loader:
        for step in range(51):
            loader.submit(order.batch(0, step), seed=0, epoch=0).result()
            if step == 0:
                start = time.time() - launched
        print(json.dumps([start, opening, psutil.Process().memory_full_info().uss / 1e6]))


def compare_sizes(folder, sizes, repeats):
    specs = [link_shards(folder, size // SHARD) for size in sizes]
    for size, spec in zip(sizes, specs, strict=True):
        start = time.perf_counter()
        assert len(open_source(spec, ReadConfig())) == size
        print(f"{size:,} samples: indexed in {time.perf_counter() - start:.1f} s")
    runs = [[] for _ in specs]
    for _ in range(repeats):
        for spec, found in zip(specs, runs, strict=True):
            words = [sys.executable, __file__, "--worker", spec, str(time.time())]
            found.append(json.loads(subprocess.check_output(words)))
    small, large = ([statistics.median(x) for x in zip(*found, strict=True)] for found in runs)
    for name, a, b in zip(
        ["warm start (s)", "of it, opening (s)", "private MB"], small, large, strict=True
    ):
        print(f"{name:<20}{a:9.3f} -> {b:9.3f}  {b / a - 1:+.0%}")


def time_batches():
    for size in (10**6, 10**7, 10**9):
        order = Order(range(size), seed=0, batch_size=4096)
        times = []
        for step in (0, 10**3, 10**6, 10**12):
            place = divmod(step, order.steps_per_epoch)
            best = (
                min(timeit.repeat(lambda o=order, p=place: o.batch(*p), number=10, repeat=5)) / 10
            )
            times.append(f"step {step:.0e} {1000 * best:.2f} ms")
        print(f"a batch of 4,096 among {size:.0e}: {', '.join(times)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("scale"))
    parser.add_argument("--sizes", type=int, nargs=2, default=[10**6, 10**7])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        be_a_worker(options.worker[0], float(options.worker[1]))
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ["HVDCLIP_CACHE"] = str(options.folder / "cache")
    compare_sizes(options.folder.resolve(), options.sizes, options.repeats)
    time_batches()


if __name__ == "__main__":
    main()
