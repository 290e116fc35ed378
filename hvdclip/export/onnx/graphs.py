"""Writes one tower as an ONNX file, and runs such a file."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hvdclip.errors import UserError
from hvdclip.models.base import unit_vectors

FORMAT_VERSION = 1

Inputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Graph:
    encode: Callable[..., Tensor]
    """From the inputs, in their order, to vectors of any length."""
    example: Inputs
    any_length: bool = False
    """The second dimension varies too, and not only the batch."""


class _Embedding(nn.Module):
    def __init__(self, network: nn.Module, encode: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self._encode = network, encode

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return unit_vectors(self._encode(*inputs))


def write_graph(path: Path, graph: Graph, network: nn.Module, metadata: Mapping[str, str]) -> None:
    """The file holds only those weights of `network` that the graph uses."""
    axes = dict(enumerate(["batch", "tokens"] if graph.any_length else ["batch"]))
    try:
        # The CPU's fused attention has strides that its conversion lacks, which T5 trips over.
        with _quiet(), sdpa_kernel(SDPBackend.MATH):
            program: Any = torch.onnx.export(
                _Embedding(network, graph.encode).eval(),
                ([torch.tensor(x) for x in graph.example.values()],),
                input_names=list(graph.example),
                output_names=["embeddings"],
                dynamic_shapes=([axes] * len(graph.example),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200].rstrip(".")
        raise UserError(
            f"torch cannot convert this model to {path.name} ({cause}). Leave out --format."
        ) from None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    program.model.metadata_props.update(metadata, hvdclip_format_version=str(FORMAT_VERSION))
    program.save(path)


def open_graph(path: Path) -> Callable[[Inputs], Tensor]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, dict(inputs))[0])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on much that a user cannot change, and prints a graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
