"""`tiny-audio` learns from scratch to match spoken captions with their text, in two languages.

One model trains on French and Spanish together, on two elastic workers. It then ranks, for each
language, 100 captions that it has neither read nor heard. The recordings are those of Tux Paint's
stamps (Debian's `tuxpaint-stamps-default`, by the Tux Paint contributors).

    python benchmarks/tux_paint_speech.py [FOLDER [FLAGS FOR TRAINING]]
"""

import csv
import io
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import soundfile
import soxr
from fashion_mnist import HOROVODRUN, HVDCLIP, add_sample

from hvdclip import load_model
from hvdclip.runs.layout import read_records

STAMPS = Path("/usr/share/tuxpaint/stamps")
LANGUAGES = ("fr", "es")
HELD_OUT = 100
SETTINGS = """--model tiny-audio --global-batch-size 64 --epochs 24 --lr 3e-3 --wd 0.5
    --aug-cfg speed=(0.87,1.15) time_mask=0.3 --save-frequency 0"""
ELASTIC = "-np 2 --min-np 1 -H localhost:1,127.0.0.1:1 --network-interface lo"


def recordings(language: str) -> list[tuple[Path, str]]:
    found = []
    for sound in sorted(STAMPS.rglob(f"*_desc_{language}.ogg")):
        notes = sound.with_name(sound.name.removesuffix(f"_desc_{language}.ogg") + ".txt")
        for line in notes.read_text("utf-8").splitlines() if notes.exists() else []:
            key, _, caption = line.partition("=")
            if key == f"{language}.utf8" and caption.strip():
                found.append((sound, caption.strip()))
    return found


def split() -> tuple[list[tuple[Path, str]], dict[str, list[tuple[Path, str]]]]:
    """The training pairs, and each language's test pairs, whose captions are in no other pair."""

    def plain(caption: str) -> str:
        return "".join(filter(str.isalnum, caption.casefold()))

    pairs, tests = {language: recordings(language) for language in LANGUAGES}, {}
    for language, own in pairs.items():
        distinct = {plain(caption): (sound, caption) for sound, caption in own}
        tests[language] = random.Random(1).sample(list(distinct.values()), HELD_OUT)
    unseen = {plain(caption) for test in tests.values() for _, caption in test}
    return [x for own in pairs.values() for x in own if plain(x[1]) not in unseen], tests


def write_data(folder: Path) -> None:
    """Training reads a CLAP shard at 16 kHz, and the tests read the original files."""
    training, tests = split()
    folder.mkdir(parents=True)
    with tarfile.open(folder / "train.tar", "w") as tar:
        for number, (sound, caption) in enumerate(training):
            waveform, rate = soundfile.read(sound, always_2d=True)
            mono = soxr.resample(waveform.mean(1), rate, 16_000).clip(-1, 1)
            soundfile.write(flac := io.BytesIO(), mono, 16_000, format="FLAC")
            notes = json.dumps({"text": [caption]}).encode()
            add_sample(tar, str(number), {"flac": flac.getvalue(), "json": notes})
    for language, test in tests.items():
        with (folder / f"{language}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("filepath", "title"), *test])


def report_rates(run: Path) -> None:
    """How far the sample rate of a file moves its vector."""
    model, rates, least = load_model(run), (16_000, 44_100, 48_000), 1.0
    for sound, _ in split()[1]["fr"][:20]:
        waveform, rate = soundfile.read(sound)
        files = [io.BytesIO() for _ in rates]
        for file, new in zip(files, rates, strict=True):
            soundfile.write(file, soxr.resample(waveform, rate, new).clip(-1, 1), new, format="WAV")
        vectors = model.encode_audio([file.getvalue() for file in files])
        least = min(least, float((vectors @ vectors.T).min()))
    print(f"20 recordings, each at {rates} Hz: the least cosine between two is {least:.5f}")


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
    data = folder / "data"
    if not data.exists():
        write_data(data)
    run = Path(tempfile.mkdtemp(prefix="run-", dir=folder))
    command = [*HOROVODRUN, *ELASTIC.split(), *HVDCLIP, "train", *SETTINGS.split(), *sys.argv[2:]]
    command += ["--train-data", str(data / "train.tar"), "--logs", str(folder), "--name", run.name]
    started = time.monotonic()
    with run.with_suffix(".log").open("w") as log:
        subprocess.run(["timeout", "600", *command], stdout=log, stderr=log, check=True)
    seconds = time.monotonic() - started
    assert {record["world_size"] for record in read_records(run, "metrics")} == {2}
    print(f"{run}: trained in {seconds:.0f} s, start-up included")

    tasks = [{"task": "retrieval", "data": str(data / f"{x}.csv"), "name": x} for x in LANGUAGES]
    (folder / "suite.yaml").write_text(json.dumps({"tasks": tasks}))
    flags = ["--model", run, "--suite", folder / "suite.yaml", "--output", run.with_suffix(".json")]
    subprocess.run([*HVDCLIP, "eval", *map(str, flags)], check=True)
    for result in json.loads(run.with_suffix(".json").read_text())["results"]:
        first = result["metrics"]["audio_to_text_R@1"]
        print(f"{result['dataset']}: the right caption of {HELD_OUT} comes first for {first:.0%}")
    report_rates(run)


if __name__ == "__main__":
    main()
