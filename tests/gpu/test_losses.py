"""Every loss and its gradients on the device, against the CPU in float64."""

from unittest import mock

import pytest
import torch

import hvdclip
from hvdclip.losses import tiles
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
