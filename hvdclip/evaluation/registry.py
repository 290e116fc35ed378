"""Evaluation tasks by name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from hvdclip.config.plugins import import_installed_plugins, load_plugin
from hvdclip.data.sample import Sample
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError, unknown_name
from hvdclip.evaluation.probe.task import Probe
from hvdclip.evaluation.tasks.base import NEEDS, SingleDatasetTask, Task, TaskOutput
from hvdclip.evaluation.tasks.captioning import Captioning
from hvdclip.evaluation.tasks.retrieval import Retrieval
from hvdclip.evaluation.tasks.similarity import Similarity
from hvdclip.evaluation.tasks.vqa import QuestionAnswering
from hvdclip.evaluation.tasks.zeroshot import ZeroShot

_TASKS: dict[str, type[Task]] = {
    "zeroshot": ZeroShot,
    "retrieval": Retrieval,
    "probe": Probe,
    "sts": Similarity,
    "vqa": QuestionAnswering,
    "caption": Captioning,
}


@dataclass(frozen=True)
class TaskData:
    """What a user's task is given: the whole dataset, the same on every worker."""

    vectors: Tensor
    """[n, d] unit vectors of the usable samples, on the CPU."""
    samples: list[Sample]
    """Each one's `key`, `texts`, `labels` and `score`."""
    classes: tuple[str, ...]
    embed_texts: Callable[[Sequence[str]], Tensor]
    """Unit vectors of any texts. Every worker must ask for the same."""


Measure = Callable[[TaskData], Mapping[str, float]]
Function = TypeVar("Function", bound=Measure)


class _UsersTask(SingleDatasetTask):
    measure: Measure
    needs_text_tower = False

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        features = self.encoder.extract(work, self.dataset)
        embed = functools.partial(self.encoder.embed_texts, work)
        data = TaskData(features.vectors, features.samples, self.dataset.info.classes, embed)
        given = self.measure(data)
        try:
            metrics = {str(name): float(value) for name, value in given.items()}
        except (AttributeError, TypeError, ValueError):
            raise UserError(f"the task {self.kind} must return a dict of numbers.") from None
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise UserError(f"the task {self.kind} gives {value} for {name}. Leave it out.")
        return TaskOutput(metrics, len(features.ids), features.bad)


def _as_task(name: str, measure: Measure, needs: Sequence[str] = ()) -> type[Task]:
    members = {"kind": name, "needs": tuple(needs), "measure": staticmethod(measure)}
    return type("UsersTask", (_UsersTask,), members)


def register_task(name: str, *, needs: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Name a function from a dataset's features to a dict of numbers.

    Data without what it `needs` (captions, labels, scores, questions) is refused before any work.
    """
    if not isinstance(name, str):
        raise UserError('register_task needs a name. Write @register_task("my_task").')
    for unknown in set(needs) - set(NEEDS):
        raise unknown_name("need", unknown, NEEDS)
    if name in _TASKS and not issubclass(_TASKS[name], _UsersTask):
        raise UserError(f"the task name {name!r} is hvdclip's own. Choose another.")

    def register(measure: Function) -> Function:
        _TASKS[name] = _as_task(name, measure, needs)
        return measure

    return register


def find_task(name: str) -> type[Task]:
    """By its name here or in CLIP_benchmark, or as `package.module:function`."""
    if ":" not in name:
        import_installed_plugins()
        for known, task in _TASKS.items():
            if name in (known, task.kind):
                return task
        raise unknown_name("task", name, [*_TASKS, "package.module:function"])
    measure = load_plugin("task", name)
    registered = (x for x in _TASKS.values() if getattr(x, "measure", None) is measure)
    return next(registered, None) or _as_task(name.partition(":")[2], measure)
