"""A training step, or the loss alone, beside open_clip's on one GPU.

    python benchmarks/gpu.py step|loss|run [--compiled] [--device cpu]

The two take turns in one process. Batches wait in pinned memory, so loading is not measured.
open_clip gets TF32, as its trainer sets, and fused AdamW. `--compiled` compiles both models, and
open_clip's loss. On a CPU it only rehearses: the sizes are small, and no kernels are compiled.

`run` times hvdclip alone, as a real job of one worker that loads its JPEGs.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import open_clip
import torch
from training import TINY, shards
from turns import speed_up

import hvdclip
from hvdclip.config.data import ReadConfig
from hvdclip.config.loss import LossConfig
from hvdclip.config.model import ComputeConfig, ModelConfig, TowerConfig
from hvdclip.config.training import GradientConfig, OptimizerConfig
from hvdclip.data.loader import Loader
from hvdclip.data.opening import open_dataset
from hvdclip.distributed.group import SingleProcess
from hvdclip.models.compute import Compute
from hvdclip.models.registry import build_model
from hvdclip.runs.layout import read_records
from hvdclip.training.adamw import build_adamw, with_presets
from hvdclip.training.objectives.choice import build_objective
from hvdclip.training.objectives.trace import trace_objective
from hvdclip.training.optimizer import trained_parameters
from hvdclip.training.prefetcher import MicroBatch
from hvdclip.training.step import TrainStep
from hvdclip.training.stopwatch import Stopwatch

BATCHES = 4  # Their captions differ in length, as a compiled model would meet them.
TURNS, CALLS_IN_A_TURN = 9, 4
STEPS_IN_A_RUN = 120  # The last two thirds are timed.


def steps(options, compute):
    """One training step of each, on the same images and captions."""
    model = build_model(ModelConfig(model=options.model))
    model.configure_training(TowerConfig(torchcompile=options.compiled))
    compute.place(model.network)
    source = open_dataset(shards("short"), ReadConfig())
    objective = build_objective(LossConfig(), model, source)
    loader = Loader(source, model.a.transform(), workers=0)
    settings = with_presets(OptimizerConfig(), model.vit_width)
    adamw = build_adamw(trained_parameters(model.network), settings)
    trace = trace_objective(objective, compute, loader, len(source))
    stepper = TrainStep(objective, trace, compute, adamw, GradientConfig())
    ids = np.arange(BATCHES * options.batch).reshape(BATCHES, -1) % len(source)
    loaded = [loader.submit(x, seed=0, epoch=0).result() for x in ids]
    packed = ({k: compute.pin(x) for k, x in objective.collate(rows).items()} for rows in loaded)
    our_batches = itertools.cycle(
        [MicroBatch(0, rows.ids, [], x) for rows, x in zip(loaded, packed, strict=True)]
    )

    def ours():
        group, work = SingleProcess(sums_gradients=True), [next(our_batches)]
        stepper.step(group, work, lr=1e-5, key=(0, 0), count=0, watch=Stopwatch())

    peer = open_clip.create_model(options.model, output_dict=True).to(compute.device)
    optimizer = torch.optim.AdamW(peer.parameters(), 1e-5, fused=True)
    forward, loss_of = torch.compile(peer, disable=not options.compiled), open_clip.ClipLoss()
    tokenizer = open_clip.get_tokenizer(options.model)

    def as_its_loader_gives(rows):
        images = torch.from_numpy(np.stack(rows.inputs)).permute(0, 3, 1, 2).contiguous() / 64 - 2
        texts = tokenizer([sample.texts[0] for sample in rows.samples])
        return compute.pin({"images": images, "texts": texts})

    their_batches = itertools.cycle(list(map(as_its_loader_gives, loaded)))

    def theirs():
        with compute.autocast():
            out = forward(*compute.send(next(their_batches)).values())
            loss = loss_of(out["image_features"], out["text_features"], out["logit_scale"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return ours, theirs


def losses(options, compute):
    """The loss of each, forward and backward."""
    a, b = torch.nn.functional.normalize(torch.randn(2, options.batch, 512), dim=2)
    inputs = [x.to(compute.device).requires_grad_() for x in (a, b, torch.tensor(1 / 0.07))]

    def call(loss_of):
        with compute.autocast():
            loss = loss_of(*inputs)
        torch.autograd.grad(loss, inputs)

    ours = hvdclip.ClipLoss()
    theirs = torch.compile(open_clip.ClipLoss(), disable=not options.compiled)
    return lambda: call(ours), lambda: call(theirs)


def turn(action, calls, *, on_gpu, tf32):
    """Seconds a call, and on a GPU the peak of memory above what stays allocated, in MB."""
    torch.backends.cuda.matmul.allow_tf32 = tf32
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    wait()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(calls):
        action()
    wait()
    seconds = (time.perf_counter() - start) / calls
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if on_gpu else 0
    return seconds, peak / 1e6


def compare(title, options, ours, theirs):
    on_gpu, contestants = options.device == "cuda", [(ours, False), (theirs, True)]
    for action, tf32 in contestants:
        turn(action, 2 * BATCHES, on_gpu=on_gpu, tf32=tf32)
    turns = [
        [turn(action, CALLS_IN_A_TURN, on_gpu=on_gpu, tf32=tf32) for action, tf32 in contestants]
        for _ in range(TURNS if on_gpu else 2)
    ]
    seconds, megabytes = np.array(turns).T
    rates = (f"{options.batch / statistics.median(x):,.0f}" for x in seconds)
    figure = f"{speed_up(*seconds)} open_clip's speed; {' against '.join(rates)} samples/s"
    if on_gpu:
        figure += "; {:,.0f} against {:,.0f} MB".format(*megabytes.max(1))
    print(f"{title}: {figure}", flush=True)


def run(title, options, precision):
    loaders = max(1, len(os.sched_getaffinity(0)) - 4)
    with tempfile.TemporaryDirectory() as logs:
        words = [sys.executable, "-m", "hvdclip", "launch", "-np", 1, "--", "train"]
        words += ["--model", options.model, "--train-data", shards("short"), "--workers", loaders]
        words += ["--global-batch-size", options.batch, "--batch-size", options.batch]
        words += ["--steps", STEPS_IN_A_RUN, "--warmup", 50, "--save-frequency", 0]
        words += ["--device", options.device, "--precision", precision, "--report-to", "none"]
        words += ["--logs", logs, "--name", "run", *["--torchcompile"] * options.compiled]
        subprocess.run(list(map(str, words)), check=True)
        before, *timed = list(read_records(Path(logs, "run"), "metrics"))[STEPS_IN_A_RUN // 3 - 1 :]
    seconds = timed[-1]["time"] - before["time"]
    waiting = sum(x["seconds"]["data"] for x in timed) / seconds
    rate = len(timed) * options.batch / seconds
    print(f"{title}, {loaders} loaders: {rate:,.0f} samples/s; {waiting:.0%} waiting for data")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("subject", choices=["step", "loss", "run"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--model", help="by default ViT-B-32, and on a CPU tiny")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--precision", choices=["amp_bf16", "fp32"], help="only this one")
    options = parser.parse_args()
    on_gpu, has_model = options.device == "cuda", options.subject != "loss"
    options.model = options.model or ("ViT-B-32" if on_gpu else TINY)
    options.batch = options.batch or (256 if has_model else 16_384) // (1 if on_gpu else 16)
    name = options.model.rpartition("/")[2] if has_model else "ClipLoss"
    if not on_gpu:
        torch.set_num_threads(1)
    slow = options.subject == "run" or (has_model and options.compiled)
    usual = ["amp_bf16"] if slow else ["amp_bf16", "fp32"]
    stance = torch.compiler.set_stance
    with contextlib.nullcontext() if on_gpu else stance(force_backend="aot_eager"):
        for precision in [options.precision] if options.precision else usual:
            title = f"{name}, batch {options.batch}, {precision}" + ", compiled" * options.compiled
            if options.subject == "run":
                run(title, options, precision)
                continue
            compute = Compute.claim(ComputeConfig(device=options.device, precision=precision))
            compare(title, options, *(steps if has_model else losses)(options, compute))


if __name__ == "__main__":
    main()
