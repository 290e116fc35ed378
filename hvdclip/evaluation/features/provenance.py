"""What made some features, in enough detail to make more of the same."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hvdclip.config import parsing
from hvdclip.config.model import FORCED_SIZES, PRESETS, ModelConfig, ModelOptions
from hvdclip.config.weights import OWN_WEIGHTS, WeightChoice
from hvdclip.errors import UserError
from hvdclip.evaluation.features.fingerprint import trials_differ
from hvdclip.models.registry import is_run

# Those that change the features. A file must never be able to set trust_remote_code.
RECORDED_OPTIONS = (
    *("pretrained", "pooling", "query_prompt", "document_prompt", "max_length"),
    *FORCED_SIZES,
)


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
    """Their digest. Files of the first release have no field after `features`."""
    trial: Sequence[float] = ()
    """The features of a fixed input."""
    choice: dict[str, Any] = field(default_factory=dict)
    """The fields of a `WeightChoice`, for an average or a mix of the model's weights."""

    @classmethod
    def read(cls, content: Any, origin: str | Path) -> Provenance:
        """From a dict of its fields, or from a result or an `embedding.json` that has no other."""
        try:
            fields = {x.name: content[x.name] for x in dataclasses.fields(cls) if x.name in content}
            options = {k: fields.get("options", content).get(k) for k in RECORDED_OPTIONS}
            checked = parsing.convert_values(ModelConfig, options | {"model": fields["model"]})
            known = {name: checked[name] for name in RECORDED_OPTIONS if checked[name] is not None}
            fields.update(model=checked["model"], options=known)
            fields.update(trial=list(map(float, fields.get("trial", ()))))
            choice = parsing.convert_values(WeightChoice, fields.get("choice", {}))
            fields.update(choice=WeightChoice(**choice).given())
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

    def weight_choice(self, model: str | None) -> WeightChoice:
        """A `model` of the user's that is no run, such as an export, holds the chosen weights."""
        if model and not is_run(model):
            return OWN_WEIGHTS
        found = {k: self._find(x) if isinstance(x, str) else x for k, x in self.choice.items()}
        return parsing.build(WeightChoice, found)

    def differs_from(self, other: Provenance) -> bool:
        """Whether the two are known to be features of different kinds."""
        if self.features != other.features:
            return True
        if self.parameters and other.parameters:
            is_same = self._without_places() == other._without_places()
            return not is_same or trials_differ(self.trial, other.trial)
        runs, steps = zip(*(_run_and_step(x.model) for x in (self, other)), strict=True)
        weights = [x.options.get("pretrained") for x in (self, other)]
        return runs[0] != runs[1] or len({*steps} - {None}) > 1 or weights[0] != weights[1]

    def _without_places(self) -> Provenance:
        options = self.options | {"pretrained": None}
        return replace(self, model="", folder=None, options=options, trial=(), choice={})

    def _find(self, text: str) -> str:
        """A path after any prefix such as `hf:`, as it was meant in the working folder of then."""
        prefix, path = re.split(r"(?<=:)(?!(?:local-dir|hf-hub):)|^(?![\w-]+:)", text, maxsplit=1)
        there = os.path.join(self.folder or "", path)
        return prefix + there if os.path.exists(there) and text not in PRESETS else text


def _run_and_step(model: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(.*)/checkpoints/step_([0-9]{1,18})", os.path.normpath(model))
    return (found[1], int(found[2])) if found else (os.path.normpath(model), None)
