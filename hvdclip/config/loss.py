"""Which loss training minimises."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import flag


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    siglip: bool = flag(False, "Use SigLIP's sigmoid loss and its learned bias.", trajectory=True)
