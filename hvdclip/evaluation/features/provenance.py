"""What made some features, in enough detail to make more of the same."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from hvdclip.config import parsing
from hvdclip.config.model import PRESETS, ModelConfig, ModelOptions
from hvdclip.distributed import trees
from hvdclip.errors import UserError

# Those that change the features. A file must never be able to set trust_remote_code.
RECORDED_OPTIONS = ("pretrained", "pooling", "query_prompt", "document_prompt", "max_length")


@dataclass(frozen=True)
class Provenance:
    model: str
    """A run is named by its checkpoint."""
    options: dict[str, Any]
    features: str
    modality: str | None = None
    frames: int | None = None
    views: int | None = None
    folder: str | None = None
    """The working folder, from which relative paths start."""
    parameters: str | None = None
    """Their `parameter_digest`. Files from before it was recorded lack it, and all after
    `features`."""

    @classmethod
    def read(cls, content: Any, origin: str | Path) -> Provenance:
        """From a dict of its fields, or from a result or an `embedding.json` that has no other."""
        try:
            fields = {x.name: content[x.name] for x in dataclasses.fields(cls) if x.name in content}
            options = {k: fields.get("options", content).get(k) for k in RECORDED_OPTIONS}
            checked = parsing.convert_values(ModelConfig, options | {"model": fields["model"]})
            known = {name: checked[name] for name in RECORDED_OPTIONS if checked[name] is not None}
            fields.update(model=checked["model"], options=known)
            return cls(**fields)
        except (KeyError, TypeError, AttributeError, UserError):
            raise UserError(
                f"{origin} does not say which model made it. Give the file as hvdclip wrote it."
            ) from None

    def model_config(self, model: str | None, options: ModelOptions) -> ModelConfig:
        """With the user's `model` and `options` in place of the recorded ones, where given."""
        recorded = dict(self.options)
        if pretrained := recorded.pop("pretrained", None):
            recorded |= (
                {} if model and os.path.isdir(model) else {"pretrained": self._find(pretrained)}
            )
        given = {k: x for k in RECORDED_OPTIONS if (x := getattr(options, k)) is not None}
        for name in given.keys() - {"pretrained"}:
            if self.parameters and given[name] != recorded.get(name):
                raise UserError(
                    f"--{name.replace('_', '-')} is not what the features were made with. Leave it "
                    "out."
                )
        return replace(options, **recorded | given).of(model or self._find(self.model))

    def differs_from(self, other: Provenance) -> bool:
        """Whether the two are known to be features of different kinds."""
        if self.features != other.features:
            return True
        if self.parameters and other.parameters:
            return self._without_places() != other._without_places()
        names = {(_run_of(x.model), x.options.get("pretrained")) for x in (self, other)}
        return len(names) > 1

    def _without_places(self) -> Provenance:
        return replace(self, model="", folder=None, options=self.options | {"pretrained": None})

    def _find(self, text: str) -> str:
        """A path after any prefix such as `hf:`, as it was meant in the working folder of then."""
        prefix, path = re.split(r"(?<=:)(?!(?:local-dir|hf-hub):)|^(?![\w-]+:)", text, maxsplit=1)
        there = os.path.join(self.folder or "", path)
        return prefix + there if os.path.exists(there) and text not in PRESETS else text


def _run_of(model: str) -> str:
    return os.path.normpath(re.sub(r"/checkpoints/step_\d+$", "", model))


def parameter_digest(network: nn.Module) -> str:
    """It depends on neither the parameters' names nor their order, which an export may change."""
    each = (trees.as_bytes(x.detach().float()).cpu().numpy().data for x in network.parameters())
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(x).digest() for x in each))).hexdigest()
