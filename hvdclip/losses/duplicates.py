"""The cells of S that are no negatives, because their two pairs have the same `a` or `b`."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from hvdclip.losses.ids import Integers, length_mistake, on_device
from hvdclip.losses.shares import Shares, raise_together
from hvdclip.losses.tiles import LEFT_OUT, Tile


@dataclass(frozen=True)
class PairIds:
    """A loss's arguments `a_ids` and `b_ids`, for this worker's rows."""

    a_ids: Integers | None
    b_ids: Integers | None

    @property
    def given(self) -> list[int]:
        """The `extras` of the `Shares` that `agreed` takes."""
        return [x is not None for x in vars(self).values()]

    def mistake(self, a: Tensor) -> str | None:
        for name, ids in vars(self).items():
            if ids is not None and not _are_integers(ids):
                return f"{name} must be one integer for each row, such as a hash of its text."
        rows = len(a) if a.ndim else 0
        return length_mistake(**{name: (x, rows) for name, x in vars(self).items()})

    def agreed(self, shares: Shares, loss: str, device: torch.device) -> Tensor | None:
        """[n, 1 or 2]: the sides for which any worker has ids. Every worker must call it."""
        sides = []
        for (name, ids), given in zip(
            vars(self).items(), zip(*shares.extras, strict=True), strict=True
        ):
            if not any(given):
                continue
            forgot = [bool(n) and not x for n, x in zip(shares.counts, given, strict=True)]
            if any(forgot):
                mistake = f"other workers pass {name}. Pass them everywhere or nowhere."
                raise_together(shares.group, loss, mistake if forgot[shares.group.rank] else None)
            sides.append(on_device(device, [] if ids is None else ids))
        return torch.stack(sides, dim=1) if sides else None


def _are_integers(ids: Integers) -> bool:
    try:
        numbers = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError):
        return False
    return numbers.ndim == 1 and not (len(numbers) and numbers.is_floating_point())


@dataclass(frozen=True)
class Duplicates:
    """Ids of a block's rows [sides, n] and columns [sides, m], in the type of its cells.

    On a CPU, comparing and adding floats is vectorised, and boolean masks are not. So an id is
    replaced by its place among the batch's, which float32 holds exactly up to 2²⁴.
    """

    rows: Tensor
    columns: Tensor

    @classmethod
    def gather(cls, shares: Shares, ids: Tensor | None, loss: str) -> Duplicates | None:
        """From what `PairIds.agreed` gave. Every worker must call it."""
        if ids is None:
            return None
        everyone = shares.group.gather(ids, f"{loss}.ids").T.contiguous()
        places = torch.searchsorted(everyone.sort().values, everyone).to(shares.dtype)
        return cls(places[:, shares.own], places)

    def leave_out(self, tile: Tile, spare: Tensor) -> None:
        """Lowers those logits, and the positives too, so far that they count in no sum."""
        for rows, columns in zip(self.rows, self.columns, strict=True):
            torch.eq(rows[tile.rows, None], columns[tile.columns], out=spare)
            tile.values.add_(spare, alpha=LEFT_OUT)
