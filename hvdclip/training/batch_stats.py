"""The small collective that follows a step's first pass: what did the workers really load?"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hvdclip.distributed.group import Group
from hvdclip.elastic.data_outage import stop_or_regroup
from hvdclip.errors import DataUnavailable, JobStop
from hvdclip.training.balancer import Report
from hvdclip.training.prefetcher import Prefetcher


@dataclass(frozen=True)
class BatchStats:
    samples: int
    digest: str
    count: int
    """The divisor of the per-sample term."""
    bad: list[dict[str, Any]]
    save_is_due: bool
    reports: list[Report]
    halved: dict[int, int]
    """By rank, the new micro-batch size of each worker that has run out of memory."""


def gather_batch_stats(
    group: Group,
    batches: Prefetcher,
    outage: DataUnavailable | None,
    report: Report,
    *,
    save_is_due: bool,
    halved_to: int,
) -> BatchStats:
    """Every worker must call it.

    A save is due for all if it is by any one's clock. None goes on if one has had an `outage`.
    """
    loaded = batches.loaded()
    ids = [sample for micro_batch in loaded for sample in micro_batch.ids]
    bad = [asdict(record) for micro_batch in loaded for record in micro_batch.bad]
    count = sum(x.count for x in loaded)
    mine = [len(ids), _digest(ids), count, len(bad), int(save_is_due), outage is not None]
    rows = [batches.rows.start, len(ids) + len(bad)]
    answers = group.gather_integers([*rows, *mine, halved_to, *report], "batch_stats")
    end = len(rows) + len(mine)
    sums = map(sum, zip(*(x[len(rows) : end] for x in answers), strict=True))
    samples, digest, count, any_bad, due, outages = sums
    if outages:
        stop_or_regroup(group, outage)
    _require_partition([x[: len(rows)] for x in answers], batches.global_batch_size)
    if any_bad:
        bad = [record for part in group.gather_values(bad, "batch_stats.bad") for record in part]
    reports = [Report(*x[end + 1 :]) for x in answers]
    halved = {rank: x[end] for rank, x in enumerate(answers) if x[end]}
    return BatchStats(samples, f"{digest % 2**64:016x}", count, bad, due > 0, reports, halved)


def _require_partition(shares: list[list[int]], total: int) -> None:
    """Each worker works its share out by itself, and a disagreement would train on wrong rows."""
    starts, ends = ([start + n * k for start, n in shares if n] for k in (0, 1))
    if [0, *ends] != [*starts, total]:
        raise JobStop(
            f"the workers' shares do not make up the batch of {total}: their first rows and "
            f"lengths are {shares}. Give every host the same version of hvdclip and the same flags."
        )


def _digest(ids: list[int]) -> int:
    """A sum of SplitMix64 hashes, so that neither order nor sharing matters."""
    mixed = np.array(ids, dtype=np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return int(mixed.view(np.int64).sum())
