"""all-MiniLM-L6-v2 learns to find a word from its gloss, in hvdclip and in sentence-transformers.

Both get the same batches, temperature, optimiser and schedule. `accuracy` trains on two workers of
which one is killed, and `speed` compares one process with the peer's cached loss. The data is
Debian's `wordnet-base` (WordNet 3.0, Princeton University).

    python benchmarks/wordnet.py accuracy|speed [FOLDER]
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from fashion_mnist import HOROVODRUN, HVDCLIP
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from transformers import get_cosine_schedule_with_warmup

from hvdclip.config.data import ReadConfig, TrainDataConfig
from hvdclip.data.opening import open_training_dataset
from hvdclip.data.sampler import Sampler
from hvdclip.runs.layout import last_record, read_records

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, WARMUP, RATE, SCALE, HELD_OUT = 64, 6, 5e-5, 20, 1000
SETTINGS = (
    f"--model hf:{MODEL} --global-batch-size {BATCH} --warmup {WARMUP} --lr {RATE} --wd 0 "
    f"--loss-options temperature={1 / SCALE} --report-to none"
).split()


def write_pairs(folder: Path) -> dict[str, list[dict[str, str]]]:
    """One gloss for each noun, so that no held-out word is seen in training."""
    glosses = {}
    for line in Path("/usr/share/wordnet/data.noun").read_text().splitlines():
        if not line.startswith(" "):
            word, gloss = line.split()[4].replace("_", " "), line.split(" | ")[1].split(";")[0]
            glosses.setdefault(word.lower(), gloss.strip())
    pairs = [{"query": gloss, "response": word} for word, gloss in glosses.items()]
    random.Random(0).shuffle(pairs)
    splits = {"test": pairs[:HELD_OUT], "train": pairs[HELD_OUT:]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return splits


def train_peer(folder: Path, pairs: list[dict[str, str]], steps: int, micro: int):
    """The model, and the time at the end of each step."""
    torch.manual_seed(0)
    model = SentenceTransformer(MODEL, device="cpu").train()
    loss = losses.CachedMultipleNegativesRankingLoss(model, scale=SCALE, mini_batch_size=micro)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, WARMUP, steps)
    data = TrainDataConfig(train_data=str(folder / "train.jsonl"))
    order = Sampler(open_training_dataset(data, ReadConfig(), "text"), seed=0, batch_size=BATCH)
    ends = []
    for step in range(steps):
        rows = [pairs[index] for index in order.batch(0, step)]
        columns = [model.preprocess([row[key] for row in rows]) for key in ("query", "response")]
        loss(columns, None).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        ends.append(time.time())
    return model, ends


def train_command(folder: Path, name: str, steps: int, micro: int) -> list[str]:
    flags = ["--train-data", folder / "train.jsonl", "--steps", steps, "--batch-size", micro]
    return [*HVDCLIP, "train", *SETTINGS, *map(str, flags), "--logs", str(folder), "--name", name]


def score(folder: Path, model: str | Path, metric: str = "R@1") -> float:
    flags = ["--model", model, "--task", "retrieval", "--data", folder / "test.jsonl"]
    flags += ["--output", folder / "result.json"]
    subprocess.run([*HVDCLIP, "eval", *map(str, flags)], check=True, capture_output=True)
    return json.loads((folder / "result.json").read_text())["metrics"][metric]


def accuracy(folder: Path, splits: dict[str, list[dict[str, str]]], steps: int = 60) -> None:
    print(f"before training: R@1 {score(folder, f'hf:{MODEL}'):.1%}", flush=True)
    run = folder / "killed"
    hosts = ["--min-np", "1", "-H", "localhost:1,127.0.0.1:1", "--network-interface", "lo"]
    command = [*HOROVODRUN, "-np", "2", *hosts, *train_command(folder, run.name, steps, BATCH)]
    with run.with_suffix(".log").open("w") as log:
        job = subprocess.Popen(["timeout", "1800", *command], stdout=log, stderr=log)
        while job.poll() is None and (last_record(run, "metrics") or {"step": 0})["step"] < 30:
            time.sleep(0.1)
        os.kill(next(read_records(run, "events"))["workers"][0]["pid"], signal.SIGKILL)
        assert job.wait() == 0, f"see {log.name}"
    assert {record["world_size"] for record in read_records(run, "metrics")} == {1, 2}
    print(f"hvdclip, one of two workers killed: R@1 {score(folder, run):.1%}", flush=True)
    peer, _ = train_peer(folder, splits["train"], steps, BATCH)
    glosses, words = (
        peer.encode([row[key] for row in splits["test"]], convert_to_tensor=True)
        for key in ("query", "response")
    )
    hits = (glosses @ words.T).argmax(1) == torch.arange(HELD_OUT)
    print(f"sentence-transformers: R@1 {hits.float().mean():.1%}")


def speed(folder: Path, splits: dict[str, list[dict[str, str]]], steps: int = 10) -> None:
    def rate(ends: list[float]) -> float:
        return BATCH * (len(ends) - 2) / (ends[-1] - ends[1])

    for micro in (16, 64):
        name = f"speed-{micro}-{time.time_ns()}"
        subprocess.run(train_command(folder, name, steps, micro), check=True, capture_output=True)
        ours = rate([record["time"] for record in read_records(folder / name, "metrics")])
        theirs = rate(train_peer(folder, splits["train"], steps, micro)[1])
        print(
            f"micro-batches of {micro}: hvdclip {ours:.1f} pairs/s, sentence-transformers "
            f"{theirs:.1f}, ratio {ours / theirs:.2f}",
            flush=True,
        )


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    folder = Path(sys.argv[2] if len(sys.argv) > 2 else tempfile.mkdtemp())
    {"accuracy": accuracy, "speed": speed}[sys.argv[1]](folder, write_pairs(folder))


if __name__ == "__main__":
    main()
