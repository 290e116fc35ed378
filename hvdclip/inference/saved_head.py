"""A probe's head, as any release has saved it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from hvdclip.config.inference import RecordedModel
from hvdclip.config.model import EncoderConfig
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.provenance import Provenance
from hvdclip.evaluation.probe.head import build_head
from hvdclip.evaluation.probe.head_file import HeadMetadata, read_metadata
from hvdclip.evaluation.result_file import read_results
from hvdclip.evaluation.results import Result
from hvdclip.inference.rebuilding import rebuild, with_tower
from hvdclip.training.file_counts import FileCounts

_HEADS_SHOWN = 12
_THRESHOLD = 0.5


@dataclass(frozen=True)
class SavedHead:
    path: Path
    layers: nn.Sequential
    metadata: HeadMetadata

    @classmethod
    def read(cls, path: Path) -> SavedHead:
        """From a result file that has one head, or from the head's own file."""
        result = None if path.suffix == ".safetensors" else _only_probe(path)
        file = path.parent / Path(str(result["head_file"])).name if result else path
        metadata = read_metadata(file)
        if metadata.loss is None:
            metadata = _completed(metadata, result or _result_beside(file), path)
        try:
            layers = build_head(load_file(file))
            fits = len(layers.get_parameter("output.bias")) == len(metadata.classes)
        except (KeyError, RuntimeError, IndexError):
            fits = False
        if not fits:
            raise UserError(
                f"{file} is not a probe's head. Give the result, or NAME.head.safetensors."
            )
        return cls(file, layers.requires_grad_(False), metadata)

    def build_encoder(
        self,
        given: RecordedModel,
        settings: EncoderConfig,
        loaders: int | None = 0,
        file_counts: FileCounts | None = None,
    ) -> Encoder:
        if (made := self.metadata.provenance) is None:
            raise UserError(
                f"{self.path} was fitted on features that hvdclip did not make, so it can label "
                "only features. Give those of the new samples, as --data or in Python features=."
            )
        encoder = rebuild(
            made, self.path, given, settings, loaders=loaders, file_counts=file_counts
        )
        if (tower := self.metadata.tower_file) is None:
            return encoder
        file = self.path.with_name(Path(tower).name)
        if read_metadata(file).digest != self.metadata.digest:
            raise UserError(f"{file} is another probe's than {self.path}. Probe again.")
        return with_tower(encoder, file)

    def scores(self, features: Tensor) -> Tensor:
        """[n, classes] from 0 to 1. They are probabilities, except for a head trained on mse."""
        return self._calibrated(self._logits(features))

    def choose(self, features: Tensor) -> list[list[tuple[str, float]]]:
        """Each row's best class with its score or, with several labels, all that reach 0.5."""
        logits, classes = self._logits(features), self.metadata.classes
        scores = self._calibrated(logits)
        # By the logits, since scores that round to 1 would tie.
        best = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, logits.argmax(1, True), True)
        chosen = scores >= _THRESHOLD if self.metadata.multi_label else best
        labels: list[list[tuple[str, float]]] = [[] for _ in features]
        for (row, at), score in zip(
            chosen.nonzero().tolist(), scores[chosen].tolist(), strict=True
        ):
            labels[row].append((classes[at], score))
        return [sorted(row, key=lambda x: -x[1]) for row in labels]

    def _logits(self, features: Tensor) -> Tensor:
        weight = next(self.layers.parameters())
        if features.shape[1:] != weight.shape[1:]:
            raise UserError(
                f"{self.path} takes features of width {weight.shape[1]}, and these have the shape "
                f"{list(features.shape)}. Make them as those that it was fitted on."
            )
        return self.layers(features.to(weight))

    def _calibrated(self, logits: Tensor) -> Tensor:
        if self.metadata.loss == "mse":
            return logits.clamp(0, 1)
        return logits.sigmoid() if self.metadata.loss == "bce" else logits.softmax(1)


def _only_probe(path: Path) -> Result:
    probes = [x for x in read_results(path)[0] if "head_file" in x]
    if not probes:
        raise UserError(
            f"{path} names no head. Give the --output of a probe with --test-data, since one over "
            "folds saves none."
        )
    if len(probes) > 1:
        names = [str(path.parent / x["head_file"]) for x in probes[:_HEADS_SHOWN]]
        more = ", and the others that it lists as head_file" * (len(probes) > len(names))
        raise UserError(f"{path} has {len(probes)} heads. Give one of: {', '.join(names)}{more}.")
    return probes[0]


def _result_beside(file: Path) -> Result:
    stem = file.name.removesuffix(".head.safetensors")
    for name in (stem, re.sub(r"\.[0-9]+$", "", stem)):  # A suite's heads are numbered.
        if (path := file.with_name(f"{name}.json")).is_file():
            for result in read_results(path)[0]:
                if result.get("head_file") == file.name:
                    return result
    raise UserError(f"{file} does not say which model it is for. Give its result file as --head.")


def _completed(metadata: HeadMetadata, result: Result, origin: Path) -> HeadMetadata:
    """For a head that has only its classes and the kind of its features."""
    return replace(
        metadata,
        loss=result.get("training", {}).get("loss", "ce"),
        multi_label="lp_acc1" not in result["metrics"],
        provenance=Provenance.read(result, origin),
        tower_file=result.get("tower_file"),
    )
