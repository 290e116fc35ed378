"""Training batches a second from JPEG shards on one core, beside open_clip's webdataset pipeline.

    pip install 'webdataset<=0.2.86' pandas
    python benchmarks/data_decoding.py
    python benchmarks/data_decoding.py --side 1024 --samples 512

Both end in the same place: normalised float32 pictures of 224 pixels and token ids, batched. They
take turns in one process, and are timed by its CPU clock.
"""

import argparse
import io
import os
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from hvdclip.config.data import ReadConfig
from hvdclip.data.loader import Loader
from hvdclip.data.modalities.image import ImageTransform
from hvdclip.data.opening import open_dataset
from hvdclip.data.sampler import Sampler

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


def hvdclip_epoch(shards, samples, tokenizer):
    source = open_dataset(shards, ReadConfig())
    order = Sampler(source, seed=0, batch_size=BATCH)
    moments = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
    mean, std = (255 * torch.tensor(x)[:, None, None] for x in moments)
    with Loader(source, ImageTransform((224, 224)), workers=0) as loader:
        for step in range(order.steps_per_epoch):
            rows = loader.submit(order.batch(0, step), seed=0, epoch=0).result()
            pixels = torch.from_numpy(np.stack(rows.inputs)).permute(0, 3, 1, 2).contiguous()
            tokenizer([sample.texts[0] for sample in rows.samples])
            yield pixels.float().sub_(mean).div_(std)


def open_clip_epoch(shards, samples, tokenizer):
    from open_clip.model_traits import CLIP_TRAITS
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.params import parse_args

    flags = f"--train-num-samples {samples} --batch-size {BATCH} --workers 0".split()
    args = parse_args(["--train-data", shards, *flags])
    args.world_size, args.rank, args.distributed = 1, 0, False
    transform = open_clip.image_transform(224, is_train=True)
    data = get_wds_dataset(args, transform, True, tokenizer=tokenizer, model_traits=CLIP_TRAITS)
    for batch in data.dataloader:
        yield batch["image"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = open_clip.get_tokenizer("ViT-B-32")
    rates = {hvdclip_epoch: [], open_clip_epoch: []}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HVDCLIP_CACHE"] = f"{scratch}/.cache"
        shards = write_shards(Path(scratch), options.samples, options.side)
        for _ in range(options.repeats + 1):
            for epoch, found in rates.items():
                start = time.process_time()
                seen = sum(len(batch) for batch in epoch(shards, options.samples, tokenizer))
                found.append(seen / (time.process_time() - start))
    # The first round pays for imports and the index.
    ours, theirs = (statistics.median(found[1:]) for found in rates.values())
    print(
        f"hvdclip {ours:.0f}, open_clip {theirs:.0f} samples/s: {ours / theirs:.2f} times as fast"
    )


if __name__ == "__main__":
    main()
