"""InfoNCE for text embeddings: each anchor finds its positive among the candidates.

With rᵢ the log-sum-exp of row i of S = anchors · candidatesᵀ / temperature, and p(i) its positive,

    B · L = Σᵢ rᵢ − Sᵢₚ₍ᵢ₎        B · dL/dSᵢⱼ = exp(Sᵢⱼ − rᵢ) − [j = p(i)]
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

from hvdclip.distributed.discovery import resolve_group
from hvdclip.errors import UserError
from hvdclip.losses.base import Loss, LossSignature
from hvdclip.losses.by_sample import report_sample_losses
from hvdclip.losses.gradients import attach, global_mean
from hvdclip.losses.ids import Integers, length_mistake, on_device
from hvdclip.losses.refill import choose_negatives
from hvdclip.losses.shares import Shares, agree, raise_together
from hvdclip.losses.tiles import LEFT_OUT, Block, Tile

_FAKE_MARGIN = 0.1


class InfoNCELoss(Loss):
    """InfoNCE on the global batch. Every worker of `group` must call it.

    Candidates are all positives and negatives of the batch, or with `in_batch=False` the anchor's
    own. `mask_fake_negatives` leaves out those more similar than its positive + 0.1.
    `hard_negatives=n` cuts or refills each anchor's negatives to n.
    """

    takes = LossSignature(
        ("a", "b"), ("negatives", "negative_counts", "positive_ids", "negative_ids", "sample_keys")
    )

    def __init__(
        self,
        temperature: float = 0.01,
        in_batch: bool = True,
        mask_fake_negatives: bool = False,
        *,
        hard_negatives: int | None = None,
        group: Any = None,
    ) -> None:
        super().__init__(group)
        if not 0 < temperature < math.inf:
            raise UserError(f"temperature is {temperature}. Use a number above 0, such as 0.05.")
        if hard_negatives is not None and hard_negatives < 0:
            raise UserError(f"hard_negatives is {hard_negatives}. Use 0 or more, or None for all.")
        self.temperature = temperature
        self.in_batch = in_batch
        self.mask_fake_negatives = mask_fake_negatives
        self.hard_negatives = hard_negatives

    def forward(
        self,
        anchors: Tensor,
        positives: Tensor,
        negatives: Tensor | None = None,
        negative_counts: Integers | None = None,
        positive_ids: Integers | None = None,
        negative_ids: Integers | None = None,
        sample_keys: Integers | None = None,
    ) -> Tensor:
        """`anchors`, `positives`: [n, d]. `negatives`: [m, d], anchor after anchor.

        `negative_counts` [n] splits them, by default evenly. A candidate with the id of an anchor's
        positive, such as a hash of its text, is not its negative. `sample_keys` [n] seed the refill
        of `hard_negatives`; the default is the row's place in the global batch.
        """
        group = resolve_group(self.group)
        negatives = positives[:0] if negatives is None else negatives
        counts, mistake = self._split(anchors, negatives, negative_counts)
        mistake = mistake or length_mistake(
            positive_ids=(positive_ids, len(anchors)),
            negative_ids=(negative_ids, len(negatives)),
            sample_keys=(sample_keys, len(anchors)),
        )
        if (positive_ids is None) != (negative_ids is None) and len(negatives):
            mistake = "pass positive_ids and negative_ids together."
        fixed = self.hard_negatives
        used = len(negatives) if fixed is None else fixed * sum(count > 0 for count in counts)
        shares = agree(
            group,
            "InfoNCELoss",
            anchors,
            positives,
            others=[negatives],
            extras=[used, positive_ids is not None],
            mistake=mistake,
        )
        ids = _candidate_ids(shares, positive_ids, negative_ids, anchors.device)
        if fixed is not None:
            keys = range(shares.total)[shares.own] if sample_keys is None else _listed(sample_keys)
            chosen = on_device(anchors.device, _choose(counts, fixed, keys))
            negatives, counts = negatives[chosen], [fixed * (count > 0) for count in counts]
            if ids is not None:
                ids = torch.cat([ids[: len(anchors)], ids[len(anchors) :][chosen]])
        with torch.autocast(anchors.device.type, enabled=False):
            candidates = torch.cat([positives.to(shares.dtype), negatives.to(shares.dtype)])
            if self.in_batch:
                return self._against_all(shares, anchors, candidates, ids)
            return self._against_own(shares, anchors.to(shares.dtype), candidates, ids, counts)

    def _split(
        self, anchors: Tensor, negatives: Tensor, given: Integers | None
    ) -> tuple[Any, str | None]:
        """Each anchor's number of negatives where that matters, and any mistake.

        Counts on a GPU stay there unchecked, unless the host needs them for `hard_negatives`.
        """
        n, m = len(anchors), len(negatives)
        if negatives.ndim != 2 or negatives.shape[1:] != anchors.shape[1:]:
            return [], f"negatives has shape {list(negatives.shape)}. Pass one flat [m, d] matrix."
        stays = isinstance(given, Tensor) and given.device.type != "cpu" and given.shape == (n,)
        if stays and n and self.hard_negatives is None:
            return given, None
        if given is not None:
            counts = _listed(given)
            if len(counts) != n or sum(counts) != m or min(counts, default=0) < 0:
                return [], f"negative_counts must hold {n} counts, none below 0, that sum to {m}."
            return counts, None
        if self.in_batch and self.hard_negatives is None:
            return [], None
        counts = [m // max(n, 1)] * n
        if sum(counts) != m:
            return [], f"{m} negatives do not divide among {n} anchors. Pass negative_counts."
        return counts, None

    def _against_own(
        self, shares: Shares, a: Tensor, candidates: Tensor, ids: Tensor | None, counts: Integers
    ) -> Tensor:
        n, sizes = len(a), on_device(a.device, counts)
        places = torch.arange(len(candidates) - n, device=a.device)
        owners = torch.searchsorted(sizes.cumsum(0), places, right=True).clamp_(max=n - 1)
        gaps = (a[owners] * candidates[n:]).sum(1) - (a * candidates[:n]).sum(1)[owners]
        logits = gaps / self.temperature
        if self.mask_fake_negatives:
            logits = logits.masked_fill(gaps > _FAKE_MARGIN, LEFT_OUT)
        if ids is not None:
            logits = logits.masked_fill(ids[n:] == ids[owners], LEFT_OUT)
        # Logits are relative to the positive's, which is therefore 0.
        top = a.new_zeros(n).scatter_reduce(0, owners, logits.detach(), "amax")
        sums = (-top).exp().index_add(0, owners, (logits - top[owners]).exp())
        is_split = (sizes.sum() == len(places)) & (sizes >= 0).all()
        by_anchor = sums.log() + top
        report_sample_losses(lambda: by_anchor)
        total = by_anchor.sum().where(is_split, math.nan)
        return global_mean(shares.group, total, n, "InfoNCELoss")

    def _against_all(
        self, shares: Shares, anchors: Tensor, candidates: Tensor, ids: Tensor | None
    ) -> Tensor:
        group, a, weight = shares.group, shares.working(anchors), 1 / shares.total
        counts = [n + used for n, (used, _) in zip(shares.counts, shares.extras, strict=True)]
        start = sum(counts[: group.rank])
        everyone = group.gather(candidates, "InfoNCELoss.candidates")
        all_ids = None if ids is None else group.gather(ids, "InfoNCELoss.ids")
        block = Block(a, everyone, shares.scalar(1 / self.temperature, a.device))
        limits = ((a * everyone[start : start + len(a)]).sum(1) + _FAKE_MARGIN) * block.scale

        def masked(keep: bool) -> Iterator[Tile]:
            for tile in block.sweep(keep=keep):
                if self.mask_fake_negatives:
                    tile.values.masked_fill_(tile.values > limits[tile.rows, None], LEFT_OUT)
                if all_ids is not None:
                    same = all_ids[start:][tile.rows, None] == all_ids[tile.columns]
                    Tile(tile.rows, tile.columns, same).pairs(start)[1].fill_(False)
                    tile.values.masked_fill_(same, LEFT_OUT)
                yield tile

        r, own = torch.full_like(limits, -math.inf), torch.empty_like(limits)
        for tile in masked(keep=shares.wants_gradients):
            block.add_logsumexp(tile, 1, r[tile.rows])
            rows, cells = tile.pairs(start)
            own[rows] = cells
        report_sample_losses(lambda: r - own)
        value = group.reduce((r - own).sum()[None], "InfoNCELoss.value")[0] * weight
        if not shares.wants_gradients:
            return value

        def tile_grads() -> Iterator[Tile]:
            for tile in masked(keep=False):
                block.exp_above(tile, r[tile.rows, None], tile.values)
                tile.pairs(start)[1].sub_(1)
                yield tile

        da, dc, _ = block.pull_back(tile_grads(), weight)
        dc = group.reduce_scatter(dc, counts, "InfoNCELoss.dc")
        return attach(value, [(anchors, da), (candidates, dc)], group.gradient_factor)


def _choose(counts: list[int], wanted: int, keys: Sequence[int]) -> list[int]:
    chosen, start = [], 0
    for count, key in zip(counts, keys, strict=True):
        chosen += [start + x for x in choose_negatives(count, wanted, Random(key))]
        start += count
    return chosen


def _candidate_ids(
    shares: Shares, positive: Integers | None, negative: Integers | None, device: torch.device
) -> Tensor | None:
    given = [has_ids for _, has_ids in shares.extras]
    if not any(given):
        return None
    if any(n and not has_ids for n, has_ids in zip(shares.counts, given, strict=True)):
        mistake = "other workers pass positive_ids. Pass them everywhere or nowhere."
        forgot = positive is None and shares.counts[shares.group.rank]
        raise_together(shares.group, "InfoNCELoss", mistake if forgot else None)
    return torch.cat([on_device(device, [] if x is None else x) for x in (positive, negative)])


def _listed(numbers: Integers) -> list[int]:
    return numbers.tolist() if isinstance(numbers, Tensor) else [int(x) for x in numbers]
