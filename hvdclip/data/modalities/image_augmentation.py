"""Random crops and colour changes, under open_clip's `--aug-cfg` names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from PIL import Image, ImageEnhance

from hvdclip.data.modalities.aug_cfg import checked_value, settings_of
from hvdclip.errors import UserError, unknown_name

Box = tuple[float, float, float, float]  # Left, top, right, bottom.

_EXAMPLES = {
    "scale": "(0.8, 1.0), two rising shares of the area",
    "ratio": "(0.75, 1.33), two rising ratios of width to height",
    "color_jitter": "(0.4, 0.4, 0.4, 0.1), for brightness, contrast, saturation and hue (to 0.5)",
    "color_jitter_prob": "0.8, a probability",
    "gray_scale_prob": "0.2, a probability",
}
_TIMM_KEYS = ("use_timm", "re_prob", "re_count", "naflex")
_ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


@dataclass(frozen=True)
class Augmentation:
    scale: tuple[float, float] = (0.9, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    color_jitter: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    color_jitter_prob: float = 0.0
    gray_scale_prob: float = 0.0

    @classmethod
    def parse(cls, words: Sequence[str]) -> Augmentation:
        """From words such as `scale=(0.8, 1.0)`."""
        values: dict[str, Any] = {}
        for setting in settings_of(words):
            name = setting.key
            if name in _TIMM_KEYS:
                if not setting.value:
                    continue
                raise UserError(
                    f"--aug-cfg {name} needs timm's transforms, which are not supported. "
                    f"Use: {', '.join(_EXAMPLES)}."
                )
            if name not in _EXAMPLES:
                raise unknown_name("--aug-cfg key", name, _EXAMPLES)
            values[name] = checked_value(setting, _checked, _EXAMPLES[name])
        if ("color_jitter" in values) != ("color_jitter_prob" in values):
            raise UserError("--aug-cfg color_jitter and color_jitter_prob go together. Give both.")
        return cls(**values)

    def crop(self, width: int, height: int, random: Random) -> Box:
        """Distributed as torchvision's RandomResizedCrop: ten tries, then a central crop."""
        low, high = self.ratio
        for _ in range(10):
            area = width * height * random.uniform(*self.scale)
            ratio = math.exp(random.uniform(math.log(low), math.log(high)))
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                left, top = (int(random.random() * (room + 1)) for room in (width - w, height - h))
                return left, top, left + w, top + h
        w, h = max(1, min(width, round(height * high))), max(1, min(height, round(width / low)))
        left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h

    @property
    def changes_colours(self) -> bool:
        return bool(self.color_jitter_prob or self.gray_scale_prob)

    def recolour(self, image: Image.Image, random: Random) -> Image.Image:
        if self.color_jitter_prob and random.random() < self.color_jitter_prob:
            for which in sorted(range(4), key=lambda _: random.random()):
                if not (strength := self.color_jitter[which]):
                    continue
                if which < len(_ENHANCERS):
                    factor = random.uniform(max(0, 1 - strength), 1 + strength)
                    image = _ENHANCERS[which](image).enhance(factor)
                else:
                    image = _turn_hue(image, random.uniform(-strength, strength))
        if self.gray_scale_prob and random.random() < self.gray_scale_prob:
            image = image.convert("L").convert("RGB")
        return image


def _checked(name: str, value: Any) -> Any:
    if name.endswith("_prob"):
        value = float(value)
        fits = 0 <= value <= 1
    elif name == "color_jitter":
        value = tuple(map(float, value if isinstance(value, tuple | list) else [value] * 3))
        value += (0.0,) * (len(value) == 3)
        fits = len(value) == 4 and min(value) >= 0 and max(value) < math.inf and value[3] <= 0.5
    else:
        value = low, high = tuple(map(float, value))
        fits = 0 < low <= high < math.inf and (name == "ratio" or low <= 1)
    if not fits:
        raise ValueError(name)
    return value


def _turn_hue(image: Image.Image, turns: float) -> Image.Image:
    hue, saturation, value = image.convert("HSV").split()
    turned = hue.point([(level + int(turns * 255)) % 256 for level in range(256)])
    return Image.merge("HSV", (turned, saturation, value)).convert("RGB")
