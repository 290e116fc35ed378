"""Where a task's features come from: a model, or files that hold them."""

from __future__ import annotations

from typing import Any, Protocol

from hvdclip.config.data import ReadConfig
from hvdclip.data.dataset import Dataset
from hvdclip.elastic.data_outage import DataDiffers
from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.features.provenance import Provenance
from hvdclip.evaluation.features.table import Features
from hvdclip.models.compute import Compute


class FeatureSource(Protocol):
    @property
    def compute(self) -> Compute: ...

    @property
    def weights(self) -> str:
        """Tells its weights from any others."""

    def extract(self, work: SharedWork, dataset: Dataset, how: str, /) -> Features:
        """Every worker must call it."""

    def digest(self, dataset: Dataset, /) -> str:
        """Of all that the dataset's features and labels depend on."""

    def describe(self) -> dict[str, Any]:
        """For a result: `model`, `pretrained`, `modality`, `notes`, and any `step` or `pooling`."""

    def provenance(self, features: str, reading: ReadConfig, /) -> Provenance | None: ...


def require_agreement(work: SharedWork, value: str, name: str) -> None:
    if len(set(work.group.gather_values(value, name))) > 1:
        raise DataDiffers(
            "the workers have different data, weights or settings. "
            "Give every host the same files and flags."
        )
