"""Training batches a second from JPEG shards on one core, beside open_clip's webdataset pipeline.

    pip install 'webdataset<=0.2.86' pandas
    python benchmarks/data_decoding.py
    python benchmarks/data_decoding.py --side 1024 --samples 512

Both end in the same place: normalised float32 images of 224 pixels and token ids, batched. Each
runs with no loader process and with one, all on the same core, and is timed by the CPU clocks of
all its processes. They take turns, and open_clip is credited with its better setting.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import open_clip
import psutil
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from turns import speed_up

from hvdclip.assembly import builtin_model
from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.setup import RunSetup
from hvdclip.models.compute import Compute
from hvdclip.models.pixels import PixelScaler
from hvdclip.training.micro_batch_size import MicroBatchSize
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.prefetcher import PrefetchBudget, Prefetcher

BATCH, SHARDS = 64, 4


def write_shards(folder, samples, side):
    """Crops of two photographs, stored as img2dataset stores them."""
    photos, random = load_sample_images().images, np.random.default_rng(0)
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number in range(shard, samples, SHARDS):
                top, left = random.integers(0, 120), random.integers(0, 330)
                crop = Image.fromarray(photos[number % 2][top : top + 300, left : left + 300])
                crop.resize((side, side)).save(jpeg := io.BytesIO(), "JPEG", quality=95)
                caption = f"view {number} of a temple or a flower on a bright day".encode()
                for suffix, content in [
                    ("jpg", jpeg.getvalue()),
                    ("txt", caption),
                    ("json", b"{}"),
                ]:
                    member = tarfile.TarInfo(f"{number:09d}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return f"{folder}/{{0..{SHARDS - 1}}}.tar"


def write_model(folder):
    """It reads 224-pixel images and CLIP's tokens, and computes next to nothing."""
    vision = {"image_size": 224, "patch_size": 56, "layers": 1, "width": 8, "head_width": 8}
    text = {"context_length": 77, "vocab_size": 49408, "width": 8, "heads": 1, "layers": 1}
    config = {"model_cfg": {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return f"local-dir:{folder}"


@contextlib.contextmanager
def training_batches(model, shards, batch_size, **flags):
    """A function that gives an epoch's micro-batches, from what `hvdclip train` assembles."""
    flags |= {"model": model, "train_data": shards, "epochs": 1, "device": "cpu"}
    with contextlib.ExitStack() as cleanup:
        setup = RunSetup.find(flags | {"logs": cleanup.enter_context(scratch_folder())}, None)
        compute = Compute.claim(setup.config.compute)
        workload = builtin_model.build_workload(setup, CustomObjects(), compute, cleanup)
        data, config = workload.data, setup.config
        plan = TrainingPlan.from_config(
            batch_size,
            dataset=data.dataset,
            batch=config.batch,
            schedule=config.schedule,
            peak_lr=0,
        )
        size = MicroBatchSize(batch_size, compute.device)
        budget = PrefetchBudget.on(compute.device, config.batch.prefetch_mb)

        def epoch():
            parts = data, workload.objective, compute, plan, lambda _: range(batch_size)
            with contextlib.closing(Prefetcher(*parts, 0, size, budget)) as batches:
                for _ in range(plan.steps):
                    batches.begin_step()
                    yield from batches.first_pass()
                    batches.end_step()

        yield epoch


@contextlib.contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("HVDCLIP_CACHE", f"{folder}/.cache")
        yield folder


def cpu_seconds():
    """Of this process and its children, those that have ended included."""
    own = psutil.Process()
    living = sum(sum(x.cpu_times()[:2]) for x in own.children())
    return time.process_time() + sum(own.cpu_times()[2:4]) + living


def rate_of(epoch):
    start = cpu_seconds()
    return sum(map(len, epoch())) / (cpu_seconds() - start)


def hvdclip_epoch(batches):
    scale = PixelScaler(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    for ready in batches():
        yield scale(ready.batch["a"]["pixels"], torch.float32)


def open_clip_loader(shards, samples, workers):
    from open_clip.model_traits import CLIP_TRAITS
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.params import parse_args

    flags = f"--train-num-samples {samples} --batch-size {BATCH} --workers {workers}".split()
    args = parse_args(["--train-data", shards, *flags])
    args.world_size, args.rank, args.distributed = 1, 0, False
    transform = open_clip.image_transform(224, is_train=True)
    tokenizer = open_clip.get_tokenizer("ViT-B-32")
    data = get_wds_dataset(args, transform, True, tokenizer=tokenizer, model_traits=CLIP_TRAITS)
    return data.dataloader


def open_clip_epoch(loader):
    return (batch["image"] for batch in loader)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=1024)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    with scratch_folder() as scratch, contextlib.ExitStack() as loaders:
        shards = write_shards(Path(scratch), options.samples, options.side)
        model, epochs = write_model(Path(scratch)), {}
        for workers in (0, 1):
            ours = loaders.enter_context(training_batches(model, shards, BATCH, workers=workers))
            theirs = open_clip_loader(shards, options.samples, workers)
            epochs["hvdclip", workers] = functools.partial(hvdclip_epoch, ours)
            epochs["open_clip", workers] = functools.partial(open_clip_epoch, theirs)
        rounds = [{k: rate_of(x) for k, x in epochs.items()} for _ in range(options.repeats + 1)]
    # The first round pays for imports and caches.
    rates = {name: [x[name] for x in rounds[1:]] for name in epochs}
    best = max((rates["open_clip", x] for x in (0, 1)), key=statistics.median)
    for (name, workers), own in rates.items():
        rate, ratio = statistics.median(own), speed_up(best, own)
        print(f"{name}, --workers {workers}: {rate:.0f} samples/s, {ratio}")


if __name__ == "__main__":
    main()
