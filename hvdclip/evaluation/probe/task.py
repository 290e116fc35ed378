"""A classifier fitted on a tower's features, by the CLIP paper's protocol or by CLAP's."""

from __future__ import annotations

import json
import math
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from hvdclip.config.evaluation import HeadConfig, ProbeConfig
from hvdclip.data.dataset import Dataset
from hvdclip.distributed import trees
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation import results
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.subset import Subset
from hvdclip.evaluation.metrics import classification, intervals
from hvdclip.evaluation.metrics.classification import count_classes, note_classes
from hvdclip.evaluation.probe import logistic
from hvdclip.evaluation.probe.finetune import FineTuning
from hvdclip.evaluation.probe.head import build_head, train_head, with_defaults
from hvdclip.evaluation.probe.logistic import Labelled, on_one_worker
from hvdclip.evaluation.probe.splitting import split_rows
from hvdclip.evaluation.tasks.base import Task, TaskOutput


@dataclass(frozen=True)
class _Head:
    state: dict[str, Tensor]
    metadata: dict[str, Any]


class Probe(Task):
    config_class = ProbeConfig
    config: ProbeConfig
    kind = "linear_probe"
    needs = ("labels",)

    def __init__(self, config: ProbeConfig, encoder: Encoder, tested_split: str = "test") -> None:
        super().__init__(config, encoder)
        self.dataset_name = config.name or config.test_data
        specs = {"train": config.train_data, "test": config.test_data, "val": config.val_data}
        self._datasets = {
            role: self.open(spec, tested_split if role == "test" else role)
            for role, spec in specs.items()
            if spec
        }
        if len(kinds := {x.info.modality for x in self._datasets.values()}) > 1:
            raise UserError(f"the probe's data is {' and '.join(sorted(kinds))}. Give one kind.")
        self._classes, self._numbers = _match_classes(self._datasets, specs)
        self._multi_label = any(x.info.multi_label for x in self._datasets.values())
        self.config = _settle_protocol(config, self._multi_label)
        accuracies = [] if self._multi_label else classification.accuracy_names(len(self._classes))
        self.metrics = [*(f"lp_{name}" for name in accuracies), "map", "mauc"]
        self._tuning: FineTuning | None = None

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        config, classes = self.config, self._classes
        features = {
            split: self.encoder.extract(work, dataset, config.features)
            for split, dataset in self._datasets.items()
        }
        data = {
            split: Labelled(
                x.vectors,
                classification.targets_of(
                    x.samples, self._numbers[split], len(classes), multi_label=self._multi_label
                ),
            )
            for split, x in features.items()
        }
        test = data.pop("test")
        seen = count_classes(data["train"].targets, len(classes)) > 0
        scored = TaskOutput({}, len(test.targets), [x for f in features.values() for x in f.bad])
        scored.notes = self._check_classes(seen, data["train"], test)
        data = {split: _among(seen, labelled) for split, labelled in data.items()}
        encoder, runs = self.encoder, []
        for seed in config.seeds:
            head, fitted = self._fit(work, data, int(seen.sum()), seed)
            if config.adam.finetune_epochs:
                ids = torch.tensor(features["train"].ids)[fitted].tolist()
                encoder, head = self._finetune(work, head, ids, seen, output)
                tuned = encoder.extract(work, self._datasets["test"], config.features)
                test = replace(test, vectors=tuned.vectors)
            scores = test.vectors.new_full((len(test.targets), len(classes)), -math.inf)
            with torch.no_grad():
                scores[:, seen] = build_head(head.state)(test.vectors)
            metrics, details = self._judge(scores, test.targets)
            runs.append({"seed": seed, **head.metadata, "metrics": metrics})
            if seed == config.seeds[0]:
                scored.details = details
                scored.metadata = self._describe(head) | self._save(
                    work, output, head, seen, encoder
                )
        scored.metrics = {k: statistics.fmean(x["metrics"][k] for x in runs) for k in metrics}
        scored.metadata["runs"] = runs
        if output is not None:
            scored.metadata["confidence_interval"] = self._interval(
                work, runs, scores, test.targets
            )
        self._tuning = None  # A suite goes on without its copy of the model.
        return scored

    def _check_classes(self, seen: Tensor, train: Labelled, test: Labelled) -> list[str]:
        classes, shots = self._classes, self.config.shots
        if seen.sum() < (1 if self._multi_label else 2):
            raise UserError(
                f"the usable samples of {self.config.train_data} have {int(seen.sum())} class(es), "
                "which leaves a probe nothing to tell apart. Check the labels."
            )
        tested = count_classes(test.targets, len(classes)) > 0
        if not (seen & tested).any():
            raise UserError(
                f"{self.config.test_data} has no sample of any class in {self.config.train_data}. "
                "Label both with the same names or numbers."
            )
        few = seen & (count_classes(train.targets, len(classes)) < (shots or 0))
        return [
            *classification.note_absent(classes, test.targets),
            *note_classes(classes, tested & ~seen, "classes unseen in training count as mistakes"),
            *note_classes(classes, few, f"classes with under {shots} samples give all they have"),
        ]

    def _fit(
        self, work: SharedWork, data: dict[str, Labelled], classes: int, seed: int
    ) -> tuple[_Head, Tensor]:
        """The head, and which rows of the training data it was fitted on."""
        config, name, device = self.config, f"{self.key}.{seed}", self.encoder.compute.device
        tunes = config.strength is None
        fitted, held = split_rows(
            data["train"].targets,
            shots=config.shots,
            hold_out=tunes and "val" not in data,
            seed=seed,
        )
        train, val = data["train"][fitted], data.get("val") or data["train"][held]
        if tunes and not len(val.targets):
            raise UserError(
                "no sample is left to tune the probe on. Give --val-data with classes of "
                "--train-data, more samples of each class, or fix --strength."
            )
        sizes = {"train_samples": len(train.targets), "val_samples": len(val.targets)}
        if config.protocol == "head":
            trained = on_one_worker(
                work, name, lambda: train_head(train, val, classes, config.adam, seed, device)
            )
            return _Head(trained["state"], {"epoch": trained["epoch"]} | sizes), fitted
        strength, weights, tried = config.strength, None, []
        if strength is None:
            best = logistic.sweep(work, name, train, val, classes, device)
            strength, weights = best.strength, best.weights
            tried = [{"strength": k, "val_acc1": x} for k, x in best.accuracies.items()]
        if weights is None or config.shots is None:  # A few-shot probe sees its shots alone.
            refit, start = train if config.shots else train + val, weights
            weights = on_one_worker(
                work, name, lambda: logistic.Regression(refit, classes, device).fit(strength, start)
            )
        weights = weights.to(train.vectors.dtype)
        state = {"output.weight": weights[:, :-1], "output.bias": weights[:, -1]}
        return _Head(state, {"strength": strength, "sweep": tried} | sizes), fitted

    def _finetune(
        self, work: SharedWork, head: _Head, ids: list[int], seen: Tensor, output: Path | None
    ) -> tuple[Encoder, _Head]:
        if self._tuning is None:
            numbers = (seen.cumsum(0) - 1)[self._numbers["train"]].tolist()
            dataset = Subset(self._datasets["train"], ids, numbers)
            dataset.info = replace(dataset.info, multi_label=self._multi_label)
            start = build_head(head.state)
            self._tuning = FineTuning(self.encoder, start, dataset, self.config, self.key)
        self._tuning.run(work.group, output and output.with_suffix(".finetune"))
        state = trees.copy_to_cpu(self._tuning.head.state_dict())
        return self._tuning.encoder, replace(head, state=state)

    def _judge(self, scores: Tensor, targets: Tensor) -> tuple[dict[str, float], dict[str, Any]]:
        ranked = classification.ranking_metrics(scores, targets)
        if self._multi_label:
            return ranked, {}
        verdicts = classification.Verdicts.reach(scores.split(4096), targets, self._classes)
        accuracies = {f"lp_{name}": x for name, x in verdicts.metrics().items()}
        return accuracies | ranked, {"confusion": verdicts.confusion()}

    def _interval(
        self, work: SharedWork, runs: list[dict[str, Any]], scores: Tensor, targets: Tensor
    ) -> dict[str, Any]:
        name = self.metrics[0]
        values = [run["metrics"][name] for run in runs]
        if len(values) > 1:
            interval = intervals.over_seeds(values)
        elif self._multi_label:
            interval = intervals.of_map(work, f"{self.key}.bootstrap", scores, targets)
        else:
            interval = intervals.of_accuracy(values[0], len(targets))
        return {"metric": name} | interval

    def _describe(self, head: _Head) -> dict[str, Any]:
        config = self.config
        metadata = {"protocol": config.protocol, "strength": head.metadata.get("strength")}
        metadata |= {k: getattr(config, k) for k in ("features", "shots", "train_data", "val_data")}
        return metadata | ({"training": vars(config.adam)} if config.protocol == "head" else {})

    def _save(
        self, work: SharedWork, output: Path | None, head: _Head, seen: Tensor, encoder: Encoder
    ) -> dict[str, str]:
        if output is None:
            return {}
        states = {"head": head.state}
        if encoder is not self.encoder:
            states["tower"] = encoder.model.network.state_dict()
        paths = {kind: output.with_suffix(f".{kind}.safetensors") for kind in states}
        metadata = {
            "format_version": str(results.FORMAT_VERSION),
            "classes": json.dumps([x for x, kept in zip(self._classes, seen, strict=True) if kept]),
            "features": self.config.features,
        }

        def write() -> None:
            for kind, state in states.items():
                tensors = {k: x.contiguous() for k, x in trees.copy_to_cpu(state).items()}
                results.publish(paths[kind], save(tensors, metadata))

        work.group.run_on_rank0(write, "probe.save")
        return {f"{kind}_file": path.name for kind, path in paths.items()}


def _settle_protocol(config: ProbeConfig, multi_label: bool) -> ProbeConfig:
    needs_head = multi_label or config.adam != HeadConfig()
    if config.protocol == "clip" and needs_head:
        cause = "multi-label data" if multi_label else "flags of a head, such as --loss or --lr"
        raise UserError(f"--protocol clip does not take {cause}. Use --protocol head.")
    if config.protocol != "head" and not needs_head:
        return replace(config, protocol="clip")
    if config.strength is not None:
        raise UserError("--strength belongs to --protocol clip. Leave it out for a head.")
    return replace(
        config, protocol="head", adam=with_defaults(config.adam, multi_label=multi_label)
    )


def _match_classes(
    datasets: dict[str, Dataset], specs: dict[str, str | None]
) -> tuple[list[str], dict[str, list[int]]]:
    """All classes, matched by name, and for each split the class of each of its labels."""
    trained = datasets["train"].info.classes
    used = {x for y in datasets.values() for x in y.info.classes if x not in y.info.unused_numbers}
    unused = {"0"} - used  # Labels that start at 1 leave no class 0.
    classes, numbers = [name for name in trained if name not in unused], {}
    places = {name: place for place, name in enumerate(classes)}
    for split, dataset in datasets.items():
        if split != "test" and dataset.info.fingerprint == datasets["test"].info.fingerprint:
            raise UserError(
                f"the probe's {split} data, {specs[split]}, is the same as its test data, which it "
                "must never be fitted or tuned on. Give it other samples."
            )
        # Names may repeat, as two of ImageNet's do.
        if dataset.info.classes == trained and unused.isdisjoint(trained):
            numbers[split] = list(range(len(trained)))
            continue
        for name in dataset.info.classes:
            if name not in places and name not in unused:
                places[name] = len(classes)
                classes.append(name)
        numbers[split] = [places.get(name, 0) for name in dataset.info.classes]
    return classes, numbers


def _among(seen: Tensor, data: Labelled) -> Labelled:
    """With only the `seen` classes, numbered anew."""
    if seen.all():
        return data
    if data.targets.ndim == 2:
        return Labelled(data.vectors, data.targets[:, seen])
    kept = data[seen[data.targets]]
    return Labelled(kept.vectors, (seen.cumsum(0) - 1)[kept.targets])
