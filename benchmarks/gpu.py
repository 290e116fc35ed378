"""A training step, or the loss alone, beside open_clip's on one GPU.

    python benchmarks/gpu.py step|loss|run [--compiled] [--device cpu]

In `step` and `loss` the two take turns in one process, and batches wait in pinned memory. Both get
TF32, as their trainers set, and open_clip gets fused AdamW. `--compiled` compiles both models, and
open_clip's loss. On a CPU it only rehearses: the sizes are small, and no kernels are compiled.

In `run` the two trainers' own commands take turns, each with its loaders reading JPEG shards.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import open_clip
import torch
from training import TINY, TUNED, job, shards
from turns import speed_up, take_turns

import hvdclip
from hvdclip.config.data import ReadConfig
from hvdclip.config.loss import LossConfig
from hvdclip.config.model import ComputeConfig, ModelConfig, TowerConfig
from hvdclip.config.training import GradientConfig, OptimizerConfig
from hvdclip.data.loader import Loader
from hvdclip.data.opening import open_dataset
from hvdclip.models.compute import Compute
from hvdclip.models.registry import build_model
from hvdclip.training.adamw import build_adamw, with_presets
from hvdclip.training.objectives.choice import build_objective
from hvdclip.training.objectives.trace import trace_objective
from hvdclip.training.optimizer import trained_parameters
from hvdclip.training.prefetcher import MicroBatch
from hvdclip.training.step import TrainStep

sys.path.append(str(Path(__file__).parents[1]))
from tests.ready_batches import take_step

BATCHES = 4  # Their captions differ in length, as a compiled model would meet them.
TURNS, CALLS_IN_A_TURN = 9, 4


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
    trace = trace_objective(objective, compute, loader, source)
    stepper = TrainStep(objective, trace, compute, adamw, GradientConfig())
    ids = np.arange(BATCHES * options.batch).reshape(BATCHES, -1) % len(source)
    loaded = [loader.submit(x, seed=0, epoch=0).result() for x in ids]
    packed = ({k: compute.pin(x) for k, x in objective.collate(rows).items()} for rows in loaded)
    our_batches = itertools.cycle(
        [MicroBatch(0, rows.ids, x) for rows, x in zip(loaded, packed, strict=True)]
    )

    def ours():
        take_step(stepper, [next(our_batches)])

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


def turn(action, calls, *, on_gpu):
    """Seconds a call, and on a GPU the peak of memory above what stays allocated, in MB."""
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
    on_gpu = options.device == "cuda"
    for action in (ours, theirs):
        turn(action, 2 * BATCHES, on_gpu=on_gpu)
    turns = [
        [turn(action, CALLS_IN_A_TURN, on_gpu=on_gpu) for action in (ours, theirs)]
        for _ in range(TURNS if on_gpu else 2)
    ]
    seconds, megabytes = np.array(turns).T
    figure = describe(seconds, options.batch)
    if on_gpu:
        figure += "; {:,.0f} against {:,.0f} MB".format(*megabytes.max(1))
    print(f"{title}: {figure}", flush=True)


def describe(seconds, batch):
    rates = (f"{batch / statistics.median(x):,.0f}" for x in seconds)
    return f"{speed_up(*seconds)} open_clip's speed; {' against '.join(rates)} samples/s"


def run(title, options, precision):
    on_gpu, cores = options.device == "cuda", range(len(os.sched_getaffinity(0)))
    loaders = max(1, len(cores) - 2)
    flags = ["--device", options.device, "--precision", precision, "--workers", loaders]
    flags += ["--epochs", 1000, *["--torchcompile"] * (options.compiled and on_gpu)]
    own_flags = {"hvdclip": ["--report-to", "none"], "open_clip": [*TUNED, "--dataset-resampled"]}
    jobs = [
        job(name, options.model, "short", options.batch, *flags, *own, cores=cores)
        for name, own in own_flags.items()
    ]
    # A turn must outlast what the loaders have ready when it begins.
    steps = 3 * loaders
    seconds = take_turns(jobs, warm_up=steps, turns=TURNS // 2 if on_gpu else 2, steps=steps)
    print(f"{title}, {loaders} loaders: {describe(seconds, options.batch)}", flush=True)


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
    options.batch = options.batch or (256 if has_model else 65_536)
    options.batch //= 1 if on_gpu else 16 if has_model else 64
    name = options.model.rpartition("/")[2] if has_model else "ClipLoss"
    if not on_gpu:
        torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = True
    slow = options.subject != "step" or options.compiled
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
