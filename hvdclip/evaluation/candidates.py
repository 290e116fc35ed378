"""The models of a study, of which one at a time is in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hvdclip.config.evaluation import ProbeConfig
from hvdclip.config.model import EncoderConfig, ModelConfig
from hvdclip.config.weights import OWN_WEIGHTS, WeightChoice
from hvdclip.data.dataset import Dataset
from hvdclip.errors import UserError
from hvdclip.evaluation.features.embed_folder import holds_only_an_embedding
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.saved import SavedSource, holds_features
from hvdclip.evaluation.suite import Entry
from hvdclip.evaluation.tasks.base import Task
from hvdclip.models.compute import Compute
from hvdclip.models.registry import is_run
from hvdclip.models.steps import choose_steps, has_checkpoints
from hvdclip.training.file_counts import FileCounts

# The number of an entry's model, or None for saved features; a step; the number of a weight choice.
Planned = tuple[int | None, int | None, int | None]
Plan = list[list[Planned]]


@dataclass(frozen=True)
class Candidate:
    model: ModelConfig | None
    """None for saved features."""
    step: int | None
    choice: WeightChoice

    @classmethod
    def of(
        cls, entry: Entry, number: int | None, step: int | None, choice: int | None
    ) -> Candidate:
        models = entry.models
        model = None if number is None else models.options.of(models.model[number])
        return cls(model, step, OWN_WEIGHTS if choice is None else models.weights.each()[choice])


def plan_of(entry: Entry) -> list[Planned]:
    names, words = entry.models.model, entry.models.checkpoints
    choices = entry.models.weights.each()
    data = entry.config.train_data if isinstance(entry.config, ProbeConfig) else ""
    if names and holds_only_an_embedding(data):
        raise UserError(f"{data} holds saved features, which need no model. Leave out --model.")
    if words and not any(map(has_checkpoints, names)):
        raise UserError("--checkpoints needs a run folder in --model. Give one, or leave it out.")
    if not names:
        if not holds_features(data):
            features = f", since {data} is neither an embed folder nor a .npy or .npz file"
            raise UserError(f"--model is required{features * bool(data)}. Name one or more models.")
        if choices[0].given():
            raise UserError("--ema and --interpolate need a model. Leave them out for features.")
        return [(None, None, None)]
    # Beside a run, other models are baselines, which stay as they are.
    trained = list(filter(is_run, names)) or names
    return [
        (names.index(name), step, choice)
        for name in dict.fromkeys(names)
        for step in (choose_steps(name, words) if has_checkpoints(name) else [None])
        for choice in (range(len(choices)) if name in trained else [None])
    ]


class LoadedCandidate:
    """Holds one candidate with its tasks, which then live through resets."""

    def __init__(
        self, entries: Sequence[Entry], settings: EncoderConfig, file_counts: FileCounts
    ) -> None:
        self._entries, self._settings, self._file_counts = entries, settings, file_counts
        self._opened: dict[Any, Dataset] = {}
        self._held: tuple[Candidate, Encoder | SavedSource] | None = None
        self._tasks: dict[int, tuple[Task, Sequence[Task]]] = {}

    def task(self, candidate: Candidate, number: int) -> tuple[Task, Sequence[Task]]:
        """That of entry `number`, and its variants. It calls no collective."""
        entry = self._entries[number]
        try:
            if self._held is None or self._held[0] != candidate:
                self._held, self._tasks = None, {}
                self._held = candidate, self._build(candidate)
            if number not in self._tasks:
                task = entry.task(entry.config, self._held[1])
                self._tasks[number] = task, task.variants()
        except UserError as error:
            name = candidate.model.model if candidate.model and entry.models.model[1:] else ""
            prefix = "" if name in str(error) else f"with {name}: "
            raise UserError(f"{entry.origin}{prefix}{error}") from None
        return self._tasks[number]

    def _build(self, candidate: Candidate) -> Encoder | SavedSource:
        if candidate.model is None:
            return SavedSource(Compute.claim(self._settings.compute))
        loaders = self._entries[0].config.reading.workers
        encoder = Encoder.build(
            candidate.model,
            self._settings,
            loaders,
            self._file_counts,
            candidate.step,
            candidate.choice,
        )
        return replace(encoder, opened=self._opened)
