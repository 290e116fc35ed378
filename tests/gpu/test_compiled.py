"""`--torchcompile` with real kernels. A CPU rehearses without them."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu import device
from tests.gpu.test_commands import second_pass_errors, with_dropout
from tests.models.test_compiling import pair, texts

pytestmark = pytest.mark.skipif(device.SIMULATED, reason="the simulated device has no compiler")

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
ON_A_GPU = device.KIND == "cuda"


def kernels():
    torch.compiler.set_stance(force_backend=None if ON_A_GPU else "aot_eager")


@contextlib.contextmanager
def fused_and_without_waits():
    torch.cuda.set_sync_debug_mode("error")
    with sdpa_kernel(FUSED):
        yield
    torch.cuda.set_sync_debug_mode("default")


def outcome(model, rows, in_bfloat16, context=contextlib.nullcontext):
    """All vectors as one, and all gradients as one."""
    network, towers = model.network, (model.a, model.b)
    shape = rows, *network.visual.image_size, 3
    inputs = list(np.random.default_rng(0).integers(0, 256, shape, np.uint8)), texts(rows)
    batches = [x.collate(y) for x, y in zip(towers, inputs, strict=True)]
    batches = [{k: x.to(device.NAME) for k, x in batch.items()} for batch in batches]
    network.zero_grad()
    with context():
        with torch.autocast(device.NAME, torch.bfloat16, enabled=in_bfloat16):
            a, b = (x.embed(y) for x, y in zip(towers, batches, strict=True))
        (a * b).sum().backward()
    gradients = [x.grad.flatten() for x in network.parameters() if x.grad is not None]
    return torch.cat([a, b]).detach(), torch.cat(gradients)


def fast_path(in_bfloat16):
    """The largest error against the model's own pass in float64, and the graphs compiled."""
    kernels()
    ours, own = pair("tiny")
    ours.network.to(device.NAME, torch.float32), own.network.to(device.NAME)
    errors, strictly = [], fused_and_without_waits if ON_A_GPU else contextlib.nullcontext
    with sdpa_kernel(FUSED) if ON_A_GPU else contextlib.nullcontext():
        outcome(ours, 512, in_bfloat16)
    for rows in (512, 171, 64, 5, 2, 1):
        both = outcome(ours, rows, in_bfloat16, strictly), outcome(own, rows, False)
        errors += [float((x - y).norm() / y.norm()) for x, y in zip(*both, strict=True)]
    assert ours.a.fast and ours.b.fast
    return float(np.max(errors)), torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.05)])
def test_the_fast_path_for_any_rows(precision, tolerance, record_property):
    error, graphs = device.call(fast_path, precision == "bfloat16")
    record_property("figure", f"within {error:.0e}, from {graphs} graphs")
    assert error < tolerance and graphs == 4


def compiled_second_passes(lines):
    kernels()
    return second_pass_errors(lines)


def test_dropout_draws_the_same_in_a_compiled_second_pass(tmp_path):
    """The passes with and without a graph are compiled apart."""
    train = [*with_dropout(tmp_path), "--torchcompile", "--precision", "fp32", "--no-tf32"]
    lines = [[*train, "--name", "kept"], [*train, "--name", "again", "--grad-checkpointing"]]
    errors = device.call(compiled_second_passes, lines)
    assert len(errors) >= 4 and max(errors) < 1e-4
