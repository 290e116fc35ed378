"""Thumbnails of the samples that an evaluation named."""

from __future__ import annotations

import io
import logging
from typing import Any

from hvdclip.config import parsing
from hvdclip.config.data import ReadConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.opening import open_dataset
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError

log = logging.getLogger(__name__)

_SIDE = 160


class Thumbnails:
    """A report can be written without the data; it then shows the samples' keys alone."""

    def __init__(self, details: dict[str, Any], settings: dict[str, Any]) -> None:
        names = {flag.name for flag in parsing.flags_of(ReadConfig)}
        given = {name: settings[name] for name in names & set(settings)}
        self._dataset: Dataset | None = None
        try:
            reading = parsing.build(ReadConfig, parsing.convert_values(ReadConfig, given))
            self._dataset = open_dataset(
                details["data"], reading, split=details["split"], quiet=True
            )
        except (UserError, OSError) as error:
            log.warning("the report will have no images: %s", error)

    def jpeg(self, item: dict[str, Any]) -> bytes | None:
        dataset = self._dataset
        if dataset is None or item["id"] >= len(dataset):
            return None
        try:
            sample = dataset.read(item["id"])
            # The data may have changed since the evaluation.
            if sample.key != item["key"]:
                return None
            image = find_modality(dataset.info.modality).thumbnail(sample.content)
        except (BadSample, OSError):
            return None
        if image is None:
            return None
        image.thumbnail((_SIDE, _SIDE))
        encoded = io.BytesIO()
        image.save(encoded, "jpeg", quality=85)
        return encoded.getvalue()
