"""Every loss and its gradients on the device, against the CPU in float64."""

from unittest import mock

import pytest
import torch

import hvdclip
from hvdclip.losses import tiles
from hvdclip.losses.fused import choice
from tests.gpu import device
from tests.losses import cases, dense

# The losses compute in float32, and round a gradient once, to the type of its input.
TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "float16": 5e-3, "bfloat16": 2e-2}
# A user's loss in `cases` makes a tensor on the CPU.
NAMES = [name for name in cases.NAMES if name != "users_own"]


def leaves(tensors, on, dtype, rounded_to):
    """Features are rounded alike on both devices. Scalars stay in float32 under autocast."""

    def placed(x):
        if not x.is_floating_point():
            return x.to(on)
        if x.ndim < 2 and rounded_to.itemsize < 4:
            return x.detach().float().to(on, torch.promote_types(dtype, torch.float32))
        return x.detach().to(rounded_to).to(on, dtype)

    return {k: placed(x).requires_grad_(x.is_floating_point()) for k, x in tensors.items()}


def error_of(ours, theirs, tensors, dtype):
    """The largest relative error of the value and of any gradient."""
    results = []
    for loss_of, on, wide in ((ours, device.NAME, dtype), (theirs, "cpu", torch.float64)):
        x = leaves(tensors, on, wide, dtype)
        with torch.autocast(on, dtype if wide.itemsize < 4 else None, enabled=wide.itemsize < 4):
            loss = loss_of(x)
        assert loss.device.type == on
        (loss * 64).backward()  # As a GradScaler keeps small gradients within float16.
        gradients = [v.grad / 64 for v in x.values() if v.grad is not None]
        results.append([v.detach().cpu().double() for v in (loss, *gradients)])
    pairs = zip(*results, strict=True)
    return max(float((a - b).norm().nan_to_num(torch.inf) / b.norm().clamp(1e-2)) for a, b in pairs)


def errors():
    # A GPU gets more than one of its own tiles, and any other device gets small ones.
    rows = tiles.GPU_TILING.side + 100 if device.KIND == "cuda" else 40
    tiling = tiles.GPU_TILING if device.KIND == "cuda" else tiles.Tiling(16, 0)
    large = {name: dense.unit_rows(rows, 32, seed) for seed, name in enumerate("ab")}
    large |= {"scale": torch.tensor(30.0), "bias": torch.tensor(-10.0)}
    in_tiles = {
        "clip in tiles": (hvdclip.ClipLoss(), dense.clip, ["a", "b", "scale"]),
        "siglip in tiles": (hvdclip.SigLipLoss(), dense.siglip, list(large)),
    }
    found = {}
    for precision in TOLERANCE:
        dtype, found[precision] = getattr(torch, precision), {}
        for name in NAMES:

            def small(x, name=name):
                return cases.calls(x, 0, 6, None)[name]()

            found[precision][name] = error_of(small, small, cases.inputs(), dtype)
        for name, (*losses, keys) in in_tiles.items():
            both = [lambda x, f=f, keys=keys: f(*(x[k] for k in keys)) for f in losses]
            with mock.patch.multiple(tiles, GPU_TILING=tiling, CPU_TILING=tiling):
                found[precision][name] = error_of(*both, large, dtype)
    return found


@pytest.fixture(scope="module")
def measured():
    return device.call(errors)


@pytest.mark.parametrize("precision", TOLERANCE)
def test_losses_match_the_cpu(measured, precision, record_property):
    found = measured[precision]
    record_property("figure", f"{len(found)} losses, within {max(found.values()):.0e}")
    assert {name: x for name, x in found.items() if not x <= TOLERANCE[precision]} == {}


def of_wrong_counts():
    a, loss = torch.eye(3, device=device.NAME), hvdclip.InfoNCELoss(in_batch=False)
    splits = [1, 0, 2], [1, 0, 1], [2, 2, 2], [4, -1, 0]
    return [bool(loss(a, a, a, torch.tensor(x, device=a.device)).isnan()) for x in splits]


@pytest.mark.skipif(device.KIND == "cpu", reason="a CPU's counts are checked")
def test_wrong_negative_counts_on_the_device_make_the_loss_nan():
    assert device.call(of_wrong_counts) == [False, True, True, True]


def with_tf32():
    """Errors against float64, and the megabytes of a large batch. No step may wait."""
    from hvdclip.losses.fused import sweeps

    torch.backends.cuda.matmul.allow_tf32 = True

    def results(loss_of, dtype, rows, width, scale):
        a, noise = (dense.unit_rows(rows, width, seed).detach() for seed in (0, 1))
        inputs = a, torch.nn.functional.normalize(noise + 0.3 * a), torch.tensor(scale)
        inputs = [x.to("cuda", dtype).requires_grad_() for x in inputs]
        agree = choice.kernels_agree(inputs[0].device, width, 0)
        torch.cuda.set_sync_debug_mode("error" if dtype == torch.float32 else "default")
        loss = loss_of(*inputs)
        gradients = torch.autograd.grad(loss, inputs)
        torch.cuda.set_sync_debug_mode("default")
        return agree, [loss.detach(), *gradients]

    def in_float64(*inputs):
        with torch.device("cuda"):
            return dense.clip(*inputs)

    errors = {}
    for name, *case in [
        ("plain", choice.FUSED_FROM - 1, 512, 14.0),
        ("one tile", choice.FUSED_FROM, 512, 14.0),
        ("padded", choice.FUSED_FROM + 1, 200, 100.0),
        ("four tiles", sweeps.TILE_SIDE + 100, 512, 30.0),
    ]:
        agree, ours = results(hvdclip.ClipLoss(), torch.float32, *case)
        assert agree, name
        pairs = zip(ours, results(in_float64, torch.float64, *case)[1], strict=True)
        errors[name] = max(float(((x - y).norm() / y.norm()).nan_to_num(1)) for x, y in pairs)
    torch.cuda.reset_peak_memory_stats()
    results(hvdclip.ClipLoss(), torch.float32, 65_536, 512, 14.0)
    return errors, torch.cuda.max_memory_allocated() / 1e6


@pytest.mark.skipif(device.KIND != "cuda", reason="the kernels need a real GPU")
def test_clip_on_tensor_cores(record_property):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU has no TF32")
    errors, megabytes = device.call(with_tf32)
    record_property("figure", f"within {max(errors.values()):.0e}; {megabytes:,.0f} MB at 65,536")
    assert max(errors.values()) < 1e-2 and megabytes < 2000, (errors, megabytes)
