"""How the time and memory of indexing a table grow with its rows, and how soon a bomb is refused.

    python benchmarks/table_indexing.py

Each table is opened by a new process with an empty cache. The time is that process's CPU time for
opening it, and the memory is its peak resident size, imports included. A table of images names
2,000 files again and again, unless `--files` says otherwise.
"""

import argparse
import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

KINDS = ["images.csv", "images.csv.gz", "texts.tsv", "texts.jsonl", "texts.json", "texts.parquet"]


def rows_of(kind, count, files):
    for n in range(count):
        text = f'picture number {n}, with a "kite" above field {n * 7919 % 1000}'
        if kind.startswith("images"):
            yield {"image": f"{n % files}.jpg", "caption": text}
        else:
            yield {"id": n, "query": text, "pos": f"a kite in the sky of {n}", "neg": "some soup"}


def write_table(path, rows):
    if path.suffix == ".parquet":
        import pyarrow.json
        import pyarrow.parquet

        write_table(lines := path.with_suffix(".jsonl"), rows)
        pyarrow.parquet.write_table(pyarrow.json.read_json(lines), path)
        return
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        elif path.suffix == ".json":
            file.writelines(("," if n else "[") + json.dumps(row) for n, row in enumerate(rows))
            file.write("]")
        else:
            first = next(rows)
            writer = csv.DictWriter(file, first, delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerow(first)
            writer.writerows(rows)


def be_the_reader(path):
    from hvdclip.config.data import ReadConfig
    from hvdclip.data.opening import open_dataset
    from hvdclip.errors import UserError

    start = time.process_time()
    try:
        outcome = len(open_dataset(path, ReadConfig()))
    except UserError as refusal:
        outcome = str(refusal)
    # getrusage would count the memory of the parent, from before the exec.
    status = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()
    peak = int(status[0]) * 1024 / 1e6
    print(json.dumps([outcome, time.process_time() - start, peak]))


def measure(path):
    with tempfile.TemporaryDirectory() as cache:
        words = [sys.executable, __file__, "--read", str(path)]
        return json.loads(subprocess.check_output(words, env=os.environ | {"HVDCLIP_CACHE": cache}))


def compare_sizes(folder, kind, sizes, files):
    found = []
    for size in sizes:
        write_table(folder / kind, rows_of(kind, size, files))
        rows, *figures = measure(folder / kind)
        assert rows == size, rows
        found.append(figures)
    (small, small_mb), (large, large_mb) = found
    print(
        f"{kind:<15}{small:6.1f} s ->{large:6.1f} s  {large / small:5.1f}x"
        f"{small_mb:7.0f} MB ->{large_mb:5.0f} MB",
        flush=True,
    )


def refuse_bombs(folder):
    block = b"\n" * (1 << 20)
    (folder / "bomb.csv.gz").write_bytes(gzip.compress(block) * 1024)
    archive = zipfile.ZipFile(folder / "bomb.zip", "w", zipfile.ZIP_DEFLATED)
    with archive, archive.open("bomb.csv", "w") as member:
        for _ in range(1024):
            member.write(block)
    for name in ("bomb.csv.gz", "bomb.zip"):
        refusal, seconds, megabytes = measure(folder / name)
        assert "unpacks to over" in refusal, refusal
        print(f"{name}, of 1 GB, is refused in {seconds:.2f} s and {megabytes:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs=2, default=[200_000, 2_000_000])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--read", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        be_the_reader(options.read)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "Pictures").mkdir()
        for n in range(options.files):
            (folder / f"Pictures/{n}.jpg").write_bytes(b"x")
        for kind in options.kinds:
            compare_sizes(folder, kind, options.sizes, options.files)
        refuse_bombs(folder)


if __name__ == "__main__":
    main()
