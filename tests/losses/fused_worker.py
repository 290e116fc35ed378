"""One worker of test_fused.py. Triton must find TRITON_INTERPRET=1 when it is imported."""

import math
from unittest import mock

import horovod.torch as hvd
import torch
import torch.nn.functional as F

import hvdclip
from hvdclip.distributed.discovery import current_group
from hvdclip.losses.fused import choice, kernels, sweeps
from tests.losses import dense

ROWS, WIDTH = 300, 40


def pairs(likeness, length=1.0):
    a, noise = (dense.unit_rows(ROWS, WIDTH, seed).detach() for seed in (0, 1))
    b = F.normalize(noise + likeness * a)
    b[7] = b[200]
    # Numbers that float16 holds, so that the inputs' rounding hides no other error.
    return [x.half().float() * length for x in (a, b)]


def check(job, cuts, a, b, scale, kappa=0.0, **ids):
    own = slice(*cuts[job.rank : job.rank + 2])
    leaves = [x.clone().requires_grad_() for x in (a[own], b[own], torch.tensor(scale))]
    loss = hvdclip.ClipLoss(job, weight_loss_kappa=kappa)(
        *leaves, **{k: x[own] for k, x in ids.items()}
    )
    da, db, dscale = torch.autograd.grad(loss, leaves)
    got = loss, job.gather(da, "da"), job.gather(db, "db"), job.reduce(dscale[None], "dscale")[0]
    wide = [x.double().requires_grad_() for x in (a, b, torch.tensor(scale))]
    weights = [dense.kappa_weights(x, kappa) for x in wide[1::-1]] if kappa else []
    wanted = dense.clip(*wide, *weights, ids=ids.values())
    for x, y in zip(got, [wanted, *torch.autograd.grad(wanted, wide)], strict=True):
        assert (x - y).norm() <= 1e-3 * y.norm(), (cuts, scale, x, y)


def check_the_trial(device):
    assert all(choice.kernels_agree(device, WIDTH, id_sides) for id_sides in (0, 2))
    with mock.patch.object(kernels, "add_product", mock.MagicMock()):
        assert not choice.kernels_agree.__wrapped__(device, WIDTH, 0)


def main():
    hvd.init()
    job = current_group(sums_gradients=True)
    check_the_trial(torch.device("cpu"))
    choice._may_round, choice.FUSED_FROM, sweeps.TILE_SIDE = lambda _: True, 1, 256
    with mock.patch.object(sweeps, "FusedNegatives", wraps=sweeps.FusedNegatives) as fused:
        check(job, (0, 1, ROWS), *pairs(0.3), 14.0)
        check(job, (0, 0, ROWS), *pairs(0.3), 100.0, kappa=0.002)
        check(job, (0, 131, ROWS), *pairs(0.3, 2.0**30), 2.0**-55)
        check(job, (0, 270, ROWS), *pairs(0.3, 2.0**-30), -(2.0**65))
        learnt = pairs(0.0)[0]  # Its gradients are far too small for float16.
        check(job, (0, 150, ROWS), learnt, learnt, 60.0)
        rows = torch.arange(ROWS)
        check(job, (0, 20, ROWS), *pairs(0.3), 14.0, a_ids=rows // 3, b_ids=rows % 5)
        for bad in (math.nan, math.inf):
            a, b = (x[:5] for x in pairs(0.3))
            a[2, 1] = bad if job.rank else 0
            assert hvdclip.ClipLoss()(a, b, 10).isnan()
    assert fused.call_count == 7 + job.rank
    print("checked the kernels", flush=True)


if __name__ == "__main__":
    main()
