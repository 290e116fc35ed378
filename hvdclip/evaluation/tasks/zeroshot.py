"""Classification by the nearest class vector, made from prompts."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.config.evaluation import TaskConfig
from hvdclip.data.sample import BadRecord
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder, Pass
from hvdclip.evaluation.metrics import classification
from hvdclip.evaluation.metrics.ranking import PANEL_CELLS
from hvdclip.evaluation.tasks.base import SingleDatasetTask, TaskOutput
from hvdclip.evaluation.tasks.prompts import choose_prompts

_MULTI_LABEL_METRIC = "mean_average_precision"


class ZeroShot(SingleDatasetTask):
    kind = "zeroshot_classification"
    needs = ("labels",)

    def __init__(self, config: TaskConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        self._prompts = choose_prompts(config, self.dataset.info)
        self.metrics = classification.accuracy_names(len(self._prompts.classes))
        if self.dataset.info.multi_label:
            self.metrics = [_MULTI_LABEL_METRIC]

    def inputs(self) -> object:
        return self.encoder.digest(self.dataset), vars(self._prompts)

    def can_use_any(self, bad: Sequence[BadRecord]) -> bool:
        return self.encoder.can_use_any(self.dataset, bad)

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        prompts, multi_label = self._prompts, self.dataset.info.multi_label
        features, classes = self.encoder.extract(work, self.dataset, self._how()), prompts.classes
        embedded = self.encoder.embed_texts(work, prompts.texts())
        centres = class_vectors(embedded, len(classes)).to(self.encoder.compute.device)
        targets = classification.targets_of(
            features.samples, prompts.numbers, len(classes), multi_label=multi_label
        )
        cells = len(classes) * features.vectors.shape[1:-1].numel()
        panels = features.vectors.split(max(1, PANEL_CELLS // 4 // cells))
        scores = (self._over_views(panel.to(centres) @ centres.T) for panel in panels)
        scored = TaskOutput({}, len(targets), features.bad)
        scored.metadata = {"classnames": classes, "templates": prompts.templates}
        scored.notes = prompts.notes + classification.note_absent(classes, targets)
        if not multi_label:
            verdicts = classification.Verdicts.reach(scores, targets, classes)
            scored.metrics, scored.details = (
                verdicts.metrics(),
                {"confusion": verdicts.confusion()},
            )
        elif targets.any():
            ranked = classification.ranking_metrics(torch.cat([x.cpu() for x in scores]), targets)
            scored.metrics = {_MULTI_LABEL_METRIC: ranked["map"]}
        else:
            raise UserError(
                f"no usable sample of {self.dataset_name} has a label. Check its labels."
            )
        return scored

    def _how(self) -> str | Pass:
        tower, compute = self.encoder.model.a, self.encoder.compute
        if not tower.has_views:
            return "projected"
        return Pass.of_tower("views", tower, compute, lambda x: {"vectors": tower.embed_views(x)})

    def _over_views(self, cosines: Tensor) -> Tensor:
        """[n, classes] from that or from [n, views, classes]."""
        if cosines.ndim == 2:
            return cosines
        if self.dataset.info.multi_label:
            return cosines.mean(1)
        scale = self.encoder.model.loss_arguments()["logit_scale"].detach()
        # The logarithm of the mean softmax, in which small probabilities do not tie at 0.
        return (cosines * scale).log_softmax(2).logsumexp(1)


def class_vectors(prompt_vectors: Tensor, classes: int) -> Tensor:
    """The normalised mean of each class's unit vectors, which come class after class."""
    return F.normalize(prompt_vectors.unflatten(0, (classes, -1)).mean(1), dim=1)
