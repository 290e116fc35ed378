"""The evaluators that training is handed."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hvdclip.config.data import ReadConfig
from hvdclip.config.evaluation import HeadConfig, ProbeConfig, TaskConfig
from hvdclip.config.named_values import UNNAMED, by_name, value_for
from hvdclip.config.validation import ValidationConfig
from hvdclip.data.custom.loader import CustomLoader
from hvdclip.data.dataset import Dataset, DatasetInfo
from hvdclip.data.index.cache import digest_of
from hvdclip.data.permutation import permute
from hvdclip.data.templated import Templated
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.custom_validation import CustomValidation
from hvdclip.evaluation.features.encoder import Encoder, Pass
from hvdclip.evaluation.features.subset import Subset
from hvdclip.evaluation.probe.task import Probe
from hvdclip.evaluation.tasks.base import SingleDatasetTask, Task, TaskOutput
from hvdclip.evaluation.tasks.retrieval import Retrieval
from hvdclip.evaluation.tasks.similarity import Similarity
from hvdclip.evaluation.tasks.zeroshot import ZeroShot
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.compute import Compute
from hvdclip.training.file_counts import FileCounts
from hvdclip.training.objectives.base import Encoded, Objective
from hvdclip.training.validator import Evaluator

log = logging.getLogger(__name__)


class _HeldOutPairs(SingleDatasetTask):
    """The training objective over batches that are the same at every call, and retrieval or, for
    pairs with scores, correlations."""

    kind = "validation"

    def __init__(self, config: TaskConfig, encoder: Encoder, objective: Objective) -> None:
        super().__init__(config, encoder)
        self.uncaptioned = info = self.dataset.info
        scored = info.has_scores and len(info.score_values or ()) != 1
        self._objective = objective
        self._task: Any = Similarity(config, encoder) if scored else Retrieval(config, encoder)
        self.dataset = self._task.dataset
        self.metrics, self._without_loss = list(self._task.metrics), ""
        try:
            objective.check(self.dataset, "--val-data")
            self.metrics.insert(0, "val_loss")
        except UserError as misfit:  # Such as scored pairs, in a run on matching ones.
            self._without_loss = f"there is no val_loss, because {misfit}"

    def at_width(self, width: int | None) -> SingleDatasetTask:
        task = super().at_width(width)
        assert isinstance(task, _HeldOutPairs)
        task._task = self._task.at_width(width)
        return task

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        if self._without_loss:
            outcome = self._task.run(work)
            outcome.notes.append(self._without_loss)
            return outcome
        items = self._task.items(work)
        # In data sorted by class, a batch of neighbours would hold only hard negatives.
        order = permute(np.arange(len(items.rows)), len(items.rows), 0).tolist()
        shuffled = replace(
            items, dataset=Subset(items.dataset, order), rows=[items.rows[x] for x in order]
        )
        encode = functools.partial(self._objective.encode_held_out, compute=self.encoder.compute)
        how = Pass("objective", self._objective.collate, encode, self._columns)
        features = self.encoder.extract(work, shuffled.dataset, how)
        outcome = self._task.judge(work, shuffled.in_the_data(features))
        outcome.notes[:0] = items.notes
        outcome.metrics = {"val_loss": features.columns["loss"].mean().item()} | outcome.metrics
        return outcome

    def _columns(self, parts: list[tuple[Encoded, int]]) -> dict[str, Tensor]:
        loss, features = self._objective.evaluate(parts)
        return {"vectors": features["a"], "loss": loss.repeat(len(features["a"]))}


@dataclass
class _Scheduled:
    kind: str
    task: Task | CustomValidation
    datasets: Collection[Dataset]
    frequency: int
    by_steps: bool
    prefix: str = ""
    set_name: str = UNNAMED
    widths: Sequence[int] = ()
    """Matryoshka's. They do not apply to a probe."""
    has_warned: bool = False

    @property
    def name(self) -> str:
        return self._qualified(self.kind)

    @property
    def metrics(self) -> list[str]:
        every = (self._named(dict.fromkeys(self.task.metrics), x) for x in (None, *self.widths))
        return [name for names in every for name in names]

    def due(self, step: int, epoch: int, epoch_ended: bool, last: bool) -> bool:
        if self.by_steps:
            return last or step % self.frequency == 0
        return last or (epoch_ended and epoch % self.frequency == 0)

    def __call__(self, work: SharedWork) -> dict[str, Any]:
        with self._holding_features():
            outcome = self.task.run(work)
            metrics = self._named(outcome.metrics, None)
            for width in dict.fromkeys(self.widths):
                assert isinstance(self.task, SingleDatasetTask | CustomValidation)
                metrics |= self._named(self.task.at_width(width).run(work).metrics, width)
        for warning in outcome.warnings() if work.group.rank == 0 and not self.has_warned else ():
            log.warning("%s: %s", self.task.dataset_name, warning)
        self.has_warned = True
        details = outcome.details | {"samples": outcome.samples, "bad_samples": len(outcome.bad)}
        prompts = [outcome.metadata.get(x) for x in ("classnames", "templates")]
        details["fingerprint"] = digest_of([x.info.fingerprint for x in self.datasets], prompts)
        return metrics | {"details": details}

    def _holding_features(self) -> contextlib.AbstractContextManager[None]:
        if self.widths and isinstance(self.task, SingleDatasetTask):
            return self.task.encoder.held.holding()
        return contextlib.nullcontext()

    def _named(self, metrics: Mapping[str, Any], width: int | None) -> dict[str, Any]:
        """The loss is the training's, which covers all widths at once."""
        start = f"dim{width}_" * bool(width) + self.prefix
        own = (name for name in metrics if not (width and name == "val_loss"))
        return {self._qualified(start + name): metrics[name] for name in own}

    def _qualified(self, name: str) -> str:
        """The set comes first, since a metric's ending tells whether lower is better."""
        return f"{self.set_name}/{name}" if self.set_name else name


@dataclass(frozen=True)
class LabelledSet:
    """Data to which `--templates` and `--classnames` apply."""

    name: str
    spec: str
    labels: tuple[str, ...]

    @classmethod
    def of(cls, name: str, spec: str, info: DatasetInfo) -> LabelledSet:
        return cls(name, spec, tuple(x for x in info.classes if x not in info.unused_numbers))


def labelled_sets(evaluators: Sequence[Evaluator]) -> list[LabelledSet]:
    found = []
    for name, task in ((x.set_name, x.task) for x in evaluators if isinstance(x, _Scheduled)):
        if isinstance(task, ZeroShot):
            found.append(LabelledSet.of(name, task.dataset_name, task.dataset.info))
        elif isinstance(task, _HeldOutPairs) and isinstance(task.dataset, Templated):
            found.append(LabelledSet.of(name, task.dataset_name, task.uncaptioned))
    return found


def custom_evaluators(
    config: ValidationConfig,
    name: str,
    loader: CustomLoader,
    objective: Objective,
    compute: Compute,
    *,
    widths: Sequence[int] = (),
) -> list[Evaluator]:
    """For validation data that is a user's own dataset. `widths` are Matryoshka's."""
    if not config.val_frequency:
        return []
    task = CustomValidation(loader, objective, compute, config.eval_batch_size)
    schedule = config.val_frequency, config.eval_by_steps
    return [_Scheduled("val", task, [loader.dataset], *schedule, set_name=name, widths=widths)]


def build_evaluators(
    config: ValidationConfig,
    model: TwoTowerModel,
    compute: Compute,
    reading: ReadConfig,
    objective: Objective,
    file_counts: FileCounts,
    *,
    own_sets: Collection[str] = (),
    widths: Sequence[int] = (),
) -> list[Evaluator]:
    """Opens and checks their data, and calls no collective.

    `own_sets` names the validation sets that are left to `custom_evaluators`. Validation and
    zero-shot classification are also scored at Matryoshka's `widths`.
    """
    # The weights change between calls, so nothing is cached, and each call has its own SharedWork.
    encoder = Encoder(
        model,
        compute,
        config.eval_batch_size,
        reading.workers,
        weights="live",
        file_counts=file_counts,
    )
    reading = replace(reading, max_bad_fraction=1)  # A warning, since the training is unharmed.
    comparing = [
        *_held_out_evaluators(config, encoder, reading, objective, own_sets),
        *_zeroshot_evaluators(config, encoder, reading),
    ]
    return [
        *(replace(x, widths=widths) for x in comparing),
        *_probe_evaluators(config, encoder, reading),
    ]


def _held_out_evaluators(
    config: ValidationConfig,
    encoder: Encoder,
    reading: ReadConfig,
    objective: Objective,
    own_sets: Collection[str],
) -> Iterator[_Scheduled]:
    for name, spec in by_name(config.val_data).items():
        if config.val_frequency and name not in own_sets:
            with _naming_in_errors("--val-data", name):
                task = _HeldOutPairs(_task_config(config, reading, name, spec), encoder, objective)
            schedule = config.val_frequency, config.eval_by_steps
            yield _Scheduled("val", task, [task.dataset], *schedule, set_name=name)


def _zeroshot_evaluators(
    config: ValidationConfig, encoder: Encoder, reading: ReadConfig
) -> Iterator[_Scheduled]:
    schedule = config.zeroshot_frequency, config.eval_by_steps
    for name, spec in by_name(config.zeroshot_data).items() if config.zeroshot_frequency else ():
        with _naming_in_errors("--zeroshot-data", name):
            task = ZeroShot(_task_config(config, reading, name, spec), encoder)
        yield _Scheduled(
            "zeroshot", task, [task.dataset], *schedule, prefix="zeroshot_", set_name=name
        )


def _probe_evaluators(
    config: ValidationConfig, encoder: Encoder, reading: ReadConfig
) -> Iterator[Evaluator]:
    if config.probe_train_data and config.probe_frequency:
        probe = ProbeConfig(
            reading=reading,
            train_data=config.probe_train_data,
            test_data=config.probe_test_data or config.probe_train_data,
            shots=(str(config.probe_shots or "all"),),
            knn=0,
            adam=HeadConfig(),
        )
        task = Probe(probe, encoder, in_training=True)
        yield _Scheduled("probe", task, task.datasets, config.probe_frequency, config.eval_by_steps)


def _task_config(config: ValidationConfig, reading: ReadConfig, name: str, spec: str) -> TaskConfig:
    return TaskConfig(
        reading=reading,
        data=spec,
        split="val",
        classnames=value_for(name, config.classnames),
        templates=value_for(name, config.templates),
    )


@contextlib.contextmanager
def _naming_in_errors(flag: str, name: str) -> Iterator[None]:
    """It also shows where a mistyped path such as `split=val` was taken for a name and a path."""
    try:
        yield
    except UserError as error:
        if name:
            error.args = (f"the set named {name} in {flag}: {error}",)
        raise
