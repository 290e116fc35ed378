"""What `--aug-cfg` does to an audio clip, beyond its random crop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from hvdclip.data.modalities.aug_cfg import checked_value, settings_of
from hvdclip.errors import unknown_name

_EXAMPLES = {
    "speed": "(0.9, 1.1), two rising factors from 0.5 to 2",
    "time_mask": "0.2, a share of the clip from 0 to 0.9",
}


@dataclass(frozen=True)
class AudioAugmentation:
    speed: tuple[float, float] = (1.0, 1.0)
    """The clip is played faster by a factor in this range, which moves its pitch too."""
    time_mask: float = 0.0
    """One stretch of at most this share of the clip is silenced."""

    @classmethod
    def parse(cls, words: Sequence[str]) -> AudioAugmentation:
        values = {}
        for setting in settings_of(words):
            name = setting.key
            if name not in _EXAMPLES:
                raise unknown_name("--aug-cfg key for audio", name, _EXAMPLES)
            values[name] = checked_value(setting, _checked, _EXAMPLES[name])
        return cls(**values)

    def masked(self, waveform: np.ndarray, random: Random | None) -> np.ndarray:
        if random is None or not self.time_mask:
            return waveform
        length = int(random.random() * self.time_mask * len(waveform))
        start = int(random.random() * (len(waveform) - length + 1))
        waveform = waveform.copy()
        waveform[start : start + length] = 0
        return waveform


def _checked(name: str, value: Any) -> Any:
    if name == "time_mask" and 0 <= value <= 0.9:
        return float(value)
    if name == "speed" and len(value) == 2 and 0.5 <= value[0] <= value[1] <= 2:
        return float(value[0]), float(value[1])
    raise ValueError(value)
