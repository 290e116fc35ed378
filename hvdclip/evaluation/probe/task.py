"""A classifier fitted on a tower's features, by the CLIP paper's protocol or by CLAP's."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdclip.config.evaluation import ProbeConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.sample import BadRecord
from hvdclip.distributed import trees
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.saved import SavedSource
from hvdclip.evaluation.features.subset import Subset
from hvdclip.evaluation.metrics import classification, intervals
from hvdclip.evaluation.metrics.classification import count_classes, note_classes
from hvdclip.evaluation.probe import head_file, neighbours
from hvdclip.evaluation.probe.data import Extracted, ProbeData, Split, count_repeats
from hvdclip.evaluation.probe.finetune import FineTuning
from hvdclip.evaluation.probe.fitting import FittedHead, fit_head, settle_protocol
from hvdclip.evaluation.probe.head import build_head
from hvdclip.evaluation.tasks.base import Task, TaskOutput


@dataclass(frozen=True)
class _Tested:
    """What the first seed made of one split."""

    scores: Tensor
    targets: Tensor
    votes: Tensor | None
    """The k-NN's, for multi-label data."""


class Probe(Task):
    config_class = ProbeConfig
    config: ProbeConfig
    kind = "linear_probe"

    def __init__(
        self, config: ProbeConfig, encoder: Encoder | SavedSource, *, in_training: bool = False
    ) -> None:
        """`in_training`, it prefers the `val` split and gives no intervals."""
        if config.adam.finetune_epochs and not isinstance(encoder, Encoder):
            raise UserError("saved features cannot be fine-tuned. Give the data and --model.")
        self._data = data = ProbeData(config, encoder, "val" if in_training else "test")
        settled = replace(settle_protocol(config, data.multi_label), features=data.features)
        super().__init__(settled, data.source)
        self.dataset_name, self._in_training = (
            config.name or data.names.get("test", data.names["train"]),
            in_training,
        )
        accuracies = [] if data.multi_label else classification.accuracy_names(len(data.classes))
        self._knn = "knn_map" if data.multi_label else "knn_acc1"
        self.metrics = [
            *(f"lp_{x}" for x in accuracies),
            "map",
            "mauc",
            *[self._knn] * bool(config.knn),
        ]
        self._tuning: FineTuning | None = None

    @property
    def datasets(self) -> Collection[Dataset]:
        return self._data.datasets.values()

    def variants(self) -> Sequence[Task]:
        copies = [copy.copy(self) for _ in self.config.shot_counts]
        for probe, shots in zip(copies, self.config.shot_counts, strict=True):
            probe.config = replace(self.config, shots=(str(shots or "all"),))
        return copies

    def holding_features(self, work: SharedWork) -> AbstractContextManager[None]:
        return self._data.holding(work)

    def inputs(self) -> object:
        return self._data.inputs()

    def can_use_any(self, bad: Sequence[BadRecord]) -> bool:
        encoder = self.encoder
        assert isinstance(encoder, Encoder)  # Saved features have no bad samples.
        return any(encoder.can_use_any(x, bad) for x in self.datasets)

    def has_saved(self, output: Path) -> bool:
        try:
            saved = map(head_file.read_metadata, self._files(output).values())
            return all(metadata.digest == self.digest() for metadata in saved)
        except UserError:
            return False

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        data, config = self._data.extract(work), self.config
        scored, runs, tested = TaskOutput({}, 0, data.bad), [], []
        for split in self._data.splits(data):
            scored.notes += [x for x in self._notes(split) if x not in scored.notes]
            for seed in config.seeds:
                head, outcome, metrics = self._trial(work, data, split, seed, output)
                fold = {} if split.fold is None else {"fold": split.fold}
                runs.append({**fold, "seed": seed, **head.metadata, "metrics": metrics})
                if seed == config.seeds[0]:
                    tested.append(outcome)
                    scored.metadata = self._describe(head, split)
                    scored.metadata |= self._save(work, output, head, split.seen)
        names = [x for x in self.metrics if all(x in run["metrics"] for run in runs)]
        scored.metrics = {k: statistics.fmean(x["metrics"][k] for x in runs) for k in names}
        scored.samples = sum(len(x.targets) for x in tested)
        scored.metadata["runs"] = runs
        if not self._data.multi_label:
            pieces = (piece for x in tested for piece in x.scores.split(4096))
            targets = torch.cat([x.targets for x in tested])
            verdicts = classification.Verdicts.reach(pieces, targets, self._data.classes)
            scored.details = {"confusion": verdicts.confusion()}
        if not self._in_training:
            scored.metadata |= self._intervals(work, runs, tested[0])
        self._tuning = None  # A suite goes on without its copy of the model.
        return scored

    def _notes(self, split: Split) -> list[str]:
        classes, (shots,), seen = self._data.classes, self.config.shot_counts, split.seen
        tested, few = count_classes(split.test.targets, len(classes)) > 0, seen.clone()
        few[seen] = count_classes(split.train.targets, int(seen.sum())) < (shots or 0)
        repeats = count_repeats(split.test.vectors, split.train.vectors)
        leak = f"{repeats:,} test sample(s) have a training sample's very features, as copies do."
        return [
            *[leak] * bool(repeats),
            *classification.note_absent(classes, split.test.targets),
            *note_classes(classes, tested & ~seen, "classes unseen in training count as mistakes"),
            *note_classes(classes, few, f"classes with under {shots} samples give all they have"),
        ]

    def _trial(
        self, work: SharedWork, data: Extracted, split: Split, seed: int, output: Path | None
    ) -> tuple[FittedHead, _Tested, dict[str, float]]:
        name, vectors, targets = f"{self.key}.{split.fold}", split.test.vectors, split.test.targets
        device = self.encoder.compute.device
        head = fit_head(work, f"{name}.{seed}", split, self.config, seed, device)
        if self.config.adam.finetune_epochs:
            ids = torch.tensor(data.train_ids)[head.rows].tolist()
            head, vectors = self._finetune(work, head, ids, split.seen, output)
        with torch.no_grad():
            scores = _over_all_classes(build_head(head.state)(vectors), split.seen)
        metrics, votes = classification.ranking_metrics(scores, targets), None
        if not self._data.multi_label:
            verdicts = classification.Verdicts.reach(
                scores.split(4096), targets, self._data.classes
            )
            metrics = {f"lp_{name}": x for name, x in verdicts.metrics().items()} | metrics
        if self.config.knn:
            is_few = self.config.shot_counts != [None]
            votes, metrics[self._knn] = self._ask_neighbours(
                work, f"{name}.knn.{seed * is_few}", split, head.rows | (not is_few)
            )
        return head, _Tested(scores, targets, votes), metrics

    def _ask_neighbours(
        self, work: SharedWork, name: str, split: Split, rows: Tensor
    ) -> tuple[Tensor | None, float]:
        votes = neighbours.vote(
            work,
            name,
            split.train[rows],
            split.test.vectors,
            k=self.config.knn,
            classes=int(split.seen.sum()),
            device=self.encoder.compute.device,
        )
        if not self._data.multi_label:
            hits = split.seen.nonzero()[votes, 0] == split.test.targets
            return None, hits.double().mean().item()
        votes = _over_all_classes(votes, split.seen)
        return votes, classification.ranking_metrics(votes, split.test.targets)["map"]

    def _finetune(
        self, work: SharedWork, head: FittedHead, ids: list[int], seen: Tensor, output: Path | None
    ) -> tuple[FittedHead, Tensor]:
        """The tuned head, and the tuned tower's features of the test data."""
        data, config = self._data, self.config
        if self._tuning is None:
            assert isinstance(self.encoder, Encoder)
            numbers = (seen.cumsum(0) - 1)[data.numbers["train"]].tolist()
            dataset = Subset(data.datasets["train"], ids, numbers)
            dataset.info = replace(dataset.info, multi_label=data.multi_label)
            self._tuning = FineTuning(
                self.encoder, build_head(head.state), dataset, config, self.key
            )
        self._tuning.run(work.group, output and output.with_suffix(".finetune"))
        state = trees.copy_to_cpu(self._tuning.head.state_dict())
        tuned = self._tuning.encoder.extract(work, data.datasets["test"], str(config.features))
        return replace(head, state=state), tuned.vectors

    def _intervals(
        self, work: SharedWork, runs: list[dict[str, Any]], tested: _Tested
    ) -> dict[str, Any]:
        def interval(name: str, scores: Tensor | None) -> dict[str, Any]:
            values, seeds = [run["metrics"][name] for run in runs], len(self.config.seeds)
            if len(values) > seeds:
                by_fold = torch.tensor(values, dtype=torch.float64).view(-1, seeds).mean(1)
                found = intervals.over_repeats(by_fold.tolist(), "folds")
            elif len(set(values)) > 1:  # Seeds that all agree say nothing about the test's error.
                found = intervals.over_repeats(values, "seeds")
            elif scores is not None and self._data.multi_label:
                found = intervals.of_map(work, f"{self.key}.{name}", scores, tested.targets)
            else:
                found = intervals.of_accuracy(values[0], len(tested.targets))
            return {"metric": name} | found

        found = {"confidence_interval": interval(self.metrics[0], tested.scores)}
        if self.config.knn:
            found["knn_confidence_interval"] = interval(self._knn, tested.votes)
        return found

    def _describe(self, head: FittedHead, split: Split) -> dict[str, Any]:
        config = self.config
        strength = head.metadata.get("strength") if split.fold is None else config.strength
        metadata: dict[str, Any] = {"protocol": config.protocol, "strength": strength}
        metadata |= {"features": config.features, "shots": config.shot_counts[0]}
        metadata |= {k: getattr(config, k) for k in ("train_data", "val_data", "folds", "knn")}
        metadata |= {f"{x}_dataset": self._data.names.get(x) for x in ("train", "val")}
        return metadata | ({"training": vars(config.adam)} if config.protocol == "head" else {})

    def _files(self, output: Path | None) -> dict[str, Path]:
        """No one head stands for the score over folds."""
        if output is None or not self.config.test_data:
            return {}
        kinds = ["tower", "head"] if self.config.adam.finetune_epochs else ["head"]
        return {kind: output.with_suffix(f".{kind}.safetensors") for kind in kinds}

    def _save(
        self, work: SharedWork, output: Path | None, head: FittedHead, seen: Tensor
    ) -> dict[str, str]:
        if not (paths := self._files(output)):
            return {}
        config, states = self.config, {"head": head.state}
        if self._tuning:
            states["tower"] = self._tuning.encoder.model.network.state_dict()

        def write() -> None:
            metadata = head_file.HeadMetadata(
                classes=[x for x, kept in zip(self._data.classes, seen, strict=True) if kept],
                features=config.features,
                loss=config.adam.loss or "ce",
                multi_label=self._data.multi_label,
                provenance=self.encoder.provenance(str(config.features), config.reading),
                tower_file=paths["tower"].name if self._tuning else None,
                digest=self.digest(),
            )
            for kind, path in paths.items():
                head_file.write_tensors(path, states[kind], metadata)

        work.group.run_on_rank0(write, "probe.save")
        return {f"{kind}_file": path.name for kind, path in paths.items()}


def _over_all_classes(scores: Tensor, seen: Tensor) -> Tensor:
    if seen.all():
        return scores
    widened = scores.new_full((len(scores), len(seen)), -math.inf)
    widened[:, seen] = scores
    return widened
