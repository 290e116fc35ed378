"""How start-up, memory and finding a batch depend on the number of samples.

    python benchmarks/data_scale.py

The shards are links to one tar of 10,000 samples. The first is indexed, and each other link gets
its own copy of that index (600 MB in all), which is what indexing it would write. A warm start is
a new process that imports the data layer, opens the shards and loads a batch; its private memory
(USS) is read after 50 more batches.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import timeit
from pathlib import Path

import psutil
from PIL import Image

from hvdclip.config.data import ReadConfig
from hvdclip.data.index.cache import digest_of
from hvdclip.data.io.storage import LocalStorage
from hvdclip.data.loader import Loader
from hvdclip.data.modalities.image import ImageTransform
from hvdclip.data.opening import open_dataset
from hvdclip.data.sampler import Sampler

SHARD, BATCH = 10_000, 256


def write_shards(folder, count):
    first = folder / "00000.tar"
    Image.new("RGB", (16, 16)).save(jpeg := io.BytesIO(), "JPEG")
    with tarfile.open(first, "w") as archive:
        for number in range(SHARD):
            for suffix, content in [("jpg", jpeg.getvalue()), ("txt", b"sample %d" % number)]:
                member = tarfile.TarInfo(f"{number:09d}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    start = time.process_time()
    catalog = open_dataset(str(first), ReadConfig())._catalog
    rate, path_of = SHARD / (time.process_time() - start), catalog._indexer.path
    index, stamp = path_of(str(first)).read_bytes(), digest_of(catalog.files[0]).encode()
    print(f"indexing: {rate:,.0f} samples/s a core, {len(index) / SHARD:.0f} bytes a sample")
    for number in range(1, count):
        (link := folder / f"{number:05d}.tar").symlink_to(first)
        copy, own_stamp = path_of(str(link)), digest_of(LocalStorage().stat(str(link))).encode()
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(index.replace(stamp, own_stamp))


def be_a_worker(shards, launched):
    began = time.time()
    source = open_dataset(shards, ReadConfig())
    opening = time.time() - began
    order = Sampler(source, seed=0, batch_size=BATCH)
    with Loader(source, ImageTransform((16, 16)), workers=0) as loader:
        for step in range(51):
            loader.submit(order.batch(0, step), seed=0, epoch=0).result()
            if step == 0:
                start = time.time() - launched
        print(json.dumps([start, opening, psutil.Process().memory_full_info().uss / 1e6]))


def compare_sizes(folder, sizes, repeats):
    write_shards(folder, max(sizes) // SHARD)
    specs = [f"{folder}/{{00000..{size // SHARD - 1:05d}}}.tar" for size in sizes]
    assert [len(open_dataset(spec, ReadConfig())) for spec in specs] == sizes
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
        order = Sampler(range(size), seed=0, batch_size=4096)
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
    parser.add_argument("--sizes", type=int, nargs=2, default=[10**6, 10**7])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        be_a_worker(options.worker[0], float(options.worker[1]))
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HVDCLIP_CACHE"] = f"{scratch}/cache"
        compare_sizes(Path(scratch), options.sizes, options.repeats)
    time_batches()


if __name__ == "__main__":
    main()
