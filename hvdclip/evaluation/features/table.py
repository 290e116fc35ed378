"""What a model makes of a dataset."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hvdclip.data.sample import BadRecord, Sample

# Features as tensors alone, for the network and the disk.
Parcel = dict[str, Tensor]

_ROWS = "rows"


@dataclass(frozen=True)
class Features:
    """One row for each usable sample, in the order asked for. Tensors are on the CPU."""

    ids: list[int]
    samples: list[Sample]
    """Without their content, unless it is a text."""
    bad: list[BadRecord]
    columns: dict[str, Tensor]
    """Empty if there are no rows."""

    @property
    def vectors(self) -> Tensor:
        return self.columns["vectors"]

    def parcel(self) -> Parcel:
        samples = [{k: x for k, x in vars(s).items() if x not in ((), b"")} for s in self.samples]
        rows = json.dumps([self.ids, samples, [vars(x) for x in self.bad]]).encode()
        return self.columns | {_ROWS: torch.frombuffer(bytearray(rows), dtype=torch.uint8)}

    @classmethod
    def from_parcel(cls, parcel: Parcel) -> Features:
        ids, samples, bad = json.loads(parcel[_ROWS].numpy().tobytes())
        columns = {name: x for name, x in parcel.items() if name != _ROWS}
        return cls(ids, [_sample(x) for x in samples], [BadRecord(**x) for x in bad], columns)

    @classmethod
    def join(cls, pieces: Iterable[Features]) -> Features:
        parts = list(pieces)
        if len(parts) == 1:
            return parts[0]
        filled = [part.columns for part in parts if part.columns]
        return cls(
            [x for part in parts for x in part.ids],
            [x for part in parts for x in part.samples],
            [x for part in parts for x in part.bad],
            join_columns(filled) if filled else {},
        )


def join_columns(parts: Sequence[Parcel]) -> Parcel:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _sample(fields: dict[str, Any]) -> Sample:
    typed: dict[str, Any] = {k: tuple(x) if isinstance(x, list) else x for k, x in fields.items()}
    return Sample(content=typed.pop("content", b""), **typed)
