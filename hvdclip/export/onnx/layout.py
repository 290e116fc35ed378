"""What the ONNX exports of all model libraries share."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdclip.data.modalities.registry import find_modality
from hvdclip.export.layout import Layout
from hvdclip.export.onnx.graphs import Graph, Inputs, open_graph, write_graph

# Beside the graphs, a model's config would make the export pass for a model with random weights.
PREPROCESSING = "preprocessing"
# Of another number, and other lengths, than the texts on which the export is checked.
_TRACED_TEXTS = ["a cat", "one more text, with a few words", "a", "the sea", "rain"]

Prepare = Callable[[list[Any]], Inputs]


@dataclass(frozen=True)
class Side:
    file: str
    encode: Callable[..., Tensor]
    any_length: bool = False


class OnnxLayout(Layout):
    @abstractmethod
    def sides(self) -> tuple[Side, Side]:
        """Those of the model's two towers, which may name one file."""

    @abstractmethod
    def write_preprocessing(self, folder: Path) -> None: ...

    @abstractmethod
    def read_preprocessing(self, folder: Path) -> tuple[Prepare, Prepare]:
        """As `usage` does it: with the model's library, and nothing of ours."""

    def write(self, folder: Path) -> None:
        (folder / PREPROCESSING).mkdir()
        self.write_preprocessing(folder / PREPROCESSING)
        model, prepares = self.model, self.read_preprocessing(folder / PREPROCESSING)
        modality = find_modality(model.a.modality)
        contents = modality.trial_inputs(model.a.transform())[0][:1] * len(_TRACED_TEXTS)
        examples = _TRACED_TEXTS if modality.is_text else contents, _TRACED_TEXTS
        learned = {name: repr(x.item()) for name, x in model.loss_arguments().items()}
        for side, prepare, example in zip(self.sides(), prepares, examples, strict=True):
            if not (folder / side.file).exists():
                graph = Graph(side.encode, prepare(example), side.any_length)
                write_graph(folder / side.file, graph, model.network, learned)

    def embed(self, folder: Path, contents: list[Any], texts: list[str]) -> tuple[Tensor, Tensor]:
        """Twice: as one batch, and one by one without padding."""
        prepares, opened = (
            self.read_preprocessing(folder / PREPROCESSING),
            functools.cache(open_graph),
        )
        found = []
        for side, prepare, inputs in zip(self.sides(), prepares, (contents, texts), strict=True):
            run = opened(folder / side.file)
            alone = torch.cat([run(prepare([x])) for x in inputs])
            found.append(torch.stack([run(prepare(inputs)), alone]))
        return found[0], found[1]

    def notes(self) -> list[str]:
        files = " and ".join(dict.fromkeys(side.file for side in self.sides()))
        return [
            f"The output of {files} is `embeddings`, a unit vector for each row of a batch of any "
            f"size. The folder {PREPROCESSING} has what turns raw data into the inputs."
        ]
