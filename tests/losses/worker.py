"""One worker of test_distributed.py: `python -m tests.losses.worker horovod|torch`."""

import os
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hvdclip
from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.sparse_allreduce import sum_used_rows
from hvdclip.distributed.timeouts import Stalled
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.metrics import ranking
from hvdclip.evaluation.tasks.retrieval import rank_both_ways
from hvdclip.evaluation.tasks.similarity import correlations
from hvdclip.evaluation.tasks.text_retrieval import infonce_metrics
from hvdclip.losses import tiles
from tests.losses import cases, dense

CUTS = {
    1: [(0, 6)],
    2: [(0, 3, 6), (0, 1, 6), (0, 0, 6)],
    3: [(0, 2, 4, 6), (0, 1, 1, 6), (0, 5, 6, 6)],
}


def check_losses(job, cuts, group):
    """With `group=None` gradients are averaged over the workers, and otherwise summed.

    To save time, the cases for fine-tuning are left to one worker and to three.
    """
    for name in cases.NAMES if job.size != 2 else cases.NAMES[: cases.NAMES.index("clip_ids")]:
        x = cases.inputs()
        loss = cases.calls(x, *cuts[job.rank : job.rank + 2], group)[name]()
        loss.backward()
        value, gradients = cases.expected(name, cuts)
        assert set(job.gather_values(loss.item(), "value")) == {loss.item()}, name
        assert loss.item() == pytest.approx(value, abs=1e-10, rel=0), (name, cuts)
        for key, parts in zip(
            gradients,
            zip(*job.gather_values([x[k].grad for k in gradients], "gradients"), strict=True),
            strict=True,
        ):
            total = sum(g for g in parts if g is not None) / (1 if group else job.size)
            assert (total - gradients[key]).abs().max() < 1e-10, (name, key, cuts)


def check_metrics(job, cuts):
    x, own = cases.inputs(), slice(2 * cuts[job.rank], 2 * cuts[job.rank + 1])
    for target in ("one_hot", "multi_hot"):
        wanted = cases.REFERENCE["metrics"][f"lp_{target}"]
        got = hvdclip.LPMetrics(list(wanted)).evaluate(x["logits"][own], x[target][own])
        assert got == pytest.approx(wanted, abs=1e-12)


def check_shared_metrics():
    """Six pairs, encoded and ranked five at a time, leave shares that are uneven or empty."""
    x, wanted, cpu = cases.inputs(), cases.REFERENCE["metrics"], torch.device("cpu")
    work, pairs = SharedWork(), torch.stack([x["a"], x["b"]], dim=1).detach().split(5)
    a, b = torch.cat(work.map("pairs", 2, lambda mine: (pairs[n] for n in mine))).unbind(1)
    documents = torch.cat([b, x["negatives"].detach().flatten(0, -2)])
    answers = [[row] for row in range(6)]
    with mock.patch.object(ranking, "PANEL_CELLS", 30):
        both = rank_both_ways(work, "pairs", a, b, [1] * 6, cpu)
        ranked = ranking.rank(work, "texts", a, documents, answers, cpu)
    got = {
        f"{direction}_{name}": value
        for direction, one in zip(["image_to_text", "text_to_image"], both, strict=True)
        for name, value in one.metrics().items()
    }
    got |= correlations(a, b, x["scores"].detach().numpy())
    got |= infonce_metrics(a, documents, answers, ranked)
    wanted = wanted["retrieval"] | wanted["paired"] | wanted["infonce"]
    assert {name: got[name] for name in wanted} == pytest.approx(wanted, abs=1e-10, rel=0)


def check_disorderly_callers(job):
    """Rank 1 records no graph and rank 0 runs two backward passes late, in the other order."""
    a, b = dense.unit_rows(2 * job.size, 4, 0), dense.unit_rows(2 * job.size, 4, 1)
    own = slice(2 * job.rank, 2 * job.rank + 2)
    with torch.set_grad_enabled(job.rank != 1):
        losses = [hvdclip.ClipLoss()(a[own], b[own], scale) for scale in (5.0, 9.0)]
    for loss, scale in zip(losses[::-1], (9.0, 5.0), strict=True):
        if job.rank == 0:
            (got,) = torch.autograd.grad(loss, b)
            (wanted,) = torch.autograd.grad(dense.clip(a, b, scale), b)
            torch.testing.assert_close(got[own], wanted[own] * job.size)
    # A worker without rows need not know the others' type, nor have anything to differentiate.
    x = torch.zeros(0, 4) if job.rank else a.bfloat16()
    hvdclip.SigLipLoss()(x, x, 10.0, -10.0).backward()


def check_one_workers_mistake_reaches_all(job):
    x, wrong = torch.ones(2, 4), job.rank == 1
    mistakes = {
        "rank 1: its two inputs": lambda: hvdclip.ClipLoss()(x, x[wrong:], 1.0),
        "widths": lambda: hvdclip.SigLipLoss()(x[:, wrong:], x[:, wrong:], 1.0, 0.0),
        "no worker has any rows": lambda: hvdclip.ClipLoss()(x[:0], x[:0], 1.0),
        "rank 1: row 1 has the label 2": lambda: hvdclip.get_loss("contrastive")(
            x, x, [0, 1 + wrong]
        ),
        "rank 1: other workers": lambda: hvdclip.InfoNCELoss()(
            x, x, positive_ids=None if wrong else [1, 2]
        ),
        "rank 1: other workers pass a_ids": lambda: hvdclip.ClipLoss()(
            x, x, 1.0, a_ids=None if wrong else [1, 2]
        ),
        "rank 1: b_ids must be one integer": lambda: hvdclip.SigLipLoss()(
            x, x, 1.0, b_ids=["a", "b"] if wrong else [1, 2]
        ),
        "on rank 1. Pass the same": lambda: hvdclip.get_loss("test_users_own")(
            x, x, 1.0, None if wrong else [1, 2]
        ),
        "rank 1: row 0": lambda: hvdclip.LPMetrics().evaluate(x, torch.tensor([4 * wrong, 0])),
    }
    for message, call in mistakes.items():
        with pytest.raises(UserError, match=message):
            call()


def check_collectives(job):
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float16):
        rows = [torch.arange(6 * r).reshape(2, 3 * r).T.remainder(3).to(dtype) for r in range(3)]
        assert torch.equal(job.gather(rows[job.rank], "rows"), torch.cat(rows[: job.size]))
        mine = torch.tensor(job.rank).to(dtype)
        assert torch.equal(job.broadcast(mine, 1, "scalar"), torch.tensor(1).to(dtype))
    assert job.gather(torch.zeros(0, 3), "nothing").shape == (0, 3)
    ranks = torch.tensor([job.rank]).bfloat16()
    results = [job.reduce(ranks, "ranks", op).item() for op in ("min", "max", "sum")]
    assert results == [0, job.size - 1, sum(range(job.size))]
    assert job.run_on_rank0(lambda: {"rank": job.rank}, "decision") == {"rank": 0}
    with pytest.raises(UserError, match="unknown loss"):
        job.run_on_rank0(lambda: hvdclip.get_loss("none"), "decision")


def check_tables(job):
    """The last worker has used no row. Tiny and non-finite numbers count as use."""
    tables = torch.zeros(job.size, 9, 2)
    for rank in range(job.size - 1):
        tables[rank, rank, 0], tables[rank, 5], tables[rank, 7 + rank, 1] = -1e-30, 2, torch.nan
    for gradients in (tables, torch.zeros_like(tables)):
        own = gradients[job.rank].clone()
        sum_used_rows(job, own, "table")
        torch.testing.assert_close(own, gradients.sum(0), rtol=0, atol=0, equal_nan=True)


def check_lone_caller(job):
    """Last, because a collective that was given up leaves the job unusable."""
    x = torch.eye(3)
    if job.rank == 0:
        hvdclip.ClipLoss(hvdclip.single_process_group())(x, x, 1.0)
    job.gather_integers([0], "barrier")
    if job.rank == 0:
        os.environ["HVDCLIP_COLLECTIVE_TIMEOUT"] = "0.3"
        with pytest.raises(Stalled, match="single_process_group"):
            hvdclip.ClipLoss()(x, x, 1.0)
    else:
        time.sleep(1.5)


def main(backend):
    if backend == "horovod":
        import horovod.torch as hvd

        hvd.init()
    else:
        rank, size, store = sys.argv[2:]
        dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=int(size))
    job = current_group(sums_gradients=True)
    settings = [
        (tiles.CPU_TILING, 100, None),
        (tiles.Tiling(2, 0), 0, job),
        (tiles.Tiling(4, 100), 100, None),
    ]
    for cuts, setting in zip(CUTS[job.size], settings, strict=False):
        tiles.CPU_TILING, tiles.GATHERED_PARTIALS, group = setting
        check_losses(job, cuts, group)
        check_metrics(job, cuts)
    check_shared_metrics()
    if job.size > 1:
        check_disorderly_callers(job)
        check_one_workers_mistake_reaches_all(job)
        check_collectives(job)
        check_tables(job)
        if "OMPI_COMM_WORLD_SIZE" not in os.environ:  # MPI cannot shut down after that.
            check_lone_caller(job)
    print(f"checked on {job.size} workers with {type(job).__name__}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
