"""Takes the kernels where TF32 is allowed, once they have agreed with plain torch on the device."""

from __future__ import annotations

import functools
import logging

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.errors import describe_error
from hvdclip.losses.duplicates import Duplicates
from hvdclip.losses.negatives import Negatives, TiledNegatives

log = logging.getLogger(__name__)

# A smaller global batch takes less time than its launches, and is not worth a compilation.
FUSED_FROM = 4096
_WIDEST = 1 << 16  # Places in a tile's features are 32-bit numbers.
_USUAL_WIDTH = 512
_TOLERANCE = 1e-2


def negatives_of(
    a: Tensor, b: Tensor, scale: Tensor, offset: int, duplicates: Duplicates | None
) -> Negatives:
    """For this worker's `a` [n, d] and everyone's `b` [m, d]. The choice does not depend on n."""
    fits = len(a) > 0 and len(b) >= FUSED_FROM and 0 < a.shape[1] <= _WIDEST
    fits = fits and a.dtype == torch.float32 and _may_round(a)
    if fits and kernels_agree(a.device, a.shape[1], len(duplicates.rows) if duplicates else 0):
        from hvdclip.losses.fused.sweeps import FusedNegatives

        return FusedNegatives(a, b, scale, offset, duplicates)
    return TiledNegatives(a, b, scale, offset, duplicates)


def has_kernels(device: torch.device) -> bool:
    """Whether a large enough batch would take them here. It compiles them, to find out."""
    return _may_round(torch.empty(0, device=device)) and kernels_agree(device, _USUAL_WIDTH, 0)


def allows_tf32() -> bool:
    """Once a program has set torch's newer `fp32_precision`, reading `allow_tf32` may raise."""
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):
        return matmul.fp32_precision == "tf32"
    return matmul.allow_tf32


def _may_round(x: Tensor) -> bool:
    # Triton launches on the current device. TF32 came with compute capability 8.
    is_current = x.is_cuda and x.device.index == torch.cuda.current_device()
    return is_current and allows_tf32() and torch.cuda.get_device_capability(x.device)[0] >= 8


@functools.cache
def kernels_agree(device: torch.device, width: int, id_sides: int) -> bool:
    """It compiles every kernel that this width and these ids need, and waits for the device."""
    try:
        from hvdclip.losses.fused.sweeps import FusedNegatives

        kinds = FusedNegatives, TiledNegatives
        ours, plain = (_trial(x, device, width, id_sides) for x in kinds)
        if all((x - y).norm() <= _TOLERANCE * y.norm() for x, y in zip(ours, plain, strict=True)):
            return True
        problem = "give other numbers than torch"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its C compiler and its assembler each fail in their way.
        problem = f"cannot run here ({describe_error(error)})"
    log.warning("ClipLoss's Triton kernels %s, so it runs without them, and more slowly.", problem)
    return False


def _trial(kind: type, device: torch.device, width: int, id_sides: int) -> list[Tensor]:
    """Both sweeps over several blocks, with padding on each side and positives off the middle."""
    noise = torch.randn(700, width, generator=torch.Generator(), dtype=torch.float32, device="cpu")
    b = F.normalize(noise[:400]).to(device)
    a = F.normalize(noise[400:] + noise[70:370]).to(device)
    ids = torch.stack([torch.arange(400).to(a) % kinds for kinds in (3, 7)])[:id_sides]
    duplicates = Duplicates(ids[:, 70:370], ids) if id_sides else None
    negatives = kind(a, b, a.new_full((), 2 * width**0.5), 70, duplicates)
    rows, columns, positives = negatives.logsumexps(keep=False)
    gradients = negatives.pull_back(rows, columns, torch.full_like(rows, 0.25), 0.5)
    return [rows.exp(), columns.exp(), positives, *gradients]
