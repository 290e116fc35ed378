"""Which weights of a trained model are used: its own, their average, or a mix with its start."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hvdclip.config.fields import flag
from hvdclip.errors import UserError

_INTERPOLATE = (
    "Mix the trained weights with the starting ones (WiSE-FT): 0 is the start, and 1 is the "
    "trained model."
)


@dataclass(frozen=True, kw_only=True)
class _Sources:
    ema: bool = flag(False, "Use the moving average of the weights that --ema-decay kept.")
    interpolate_from: str | None = flag(
        None,
        "The starting model for --interpolate: anything that --model takes.",
        unset="the run's checkpoints/start",
        place="source",
    )
    interpolate_pretrained: str | None = flag(
        None, "The weights of --interpolate-from, as an open_clip tag or a file.", unset="none"
    )

    def _check(self, *, interpolates: bool) -> None:
        if self.interpolate_pretrained and not self.interpolate_from:
            raise UserError("--interpolate-pretrained needs its model. Give --interpolate-from.")
        if self.interpolate_from and not interpolates:
            raise UserError("--interpolate-from needs a proportion. Add --interpolate 0.5.")


@dataclass(frozen=True, kw_only=True)
class WeightChoice(_Sources):
    interpolate: float | None = flag(None, _INTERPOLATE, unset="no mix", minimum=0, maximum=1)

    def __post_init__(self) -> None:
        self._check(interpolates=self.interpolate is not None)

    def given(self) -> dict[str, Any]:
        """Empty for a model's own weights."""
        return {k: x for k, x in vars(self).items() if x is not None and x is not False}

    def words(self) -> list[str]:
        """For the name of a file."""
        mix = [] if self.interpolate is None else [f"mix{self.interpolate:g}"]
        return ["ema"] * self.ema + mix


@dataclass(frozen=True, kw_only=True)
class WeightChoices(_Sources):
    interpolate: tuple[float, ...] = flag(
        (),
        f"{_INTERPOLATE} Several, such as 0 0.5 1, give a result each.",
        unset="no mix",
        minimum=0,
        maximum=1,
    )

    def __post_init__(self) -> None:
        self._check(interpolates=bool(self.interpolate))

    def each(self) -> list[WeightChoice]:
        others = {k: x for k, x in vars(self).items() if k != "interpolate"}
        mixes = dict.fromkeys(self.interpolate or [None])
        return [WeightChoice(interpolate=x, **others) for x in mixes]


OWN_WEIGHTS = WeightChoice()
