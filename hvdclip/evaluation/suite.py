"""What a job is asked to evaluate: one task, or the entries of a suite file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hvdclip.config import parsing
from hvdclip.config.evaluation import DatasetConfig, TaskConfig
from hvdclip.config.model import ModelsConfig
from hvdclip.errors import UserError
from hvdclip.evaluation.features.embed_folder import holds_only_an_embedding
from hvdclip.evaluation.registry import find_task
from hvdclip.evaluation.tasks.base import Task

_FORMAT_VERSION = 1
_EXAMPLE = "Write `tasks:` and under it entries such as `- {task: zeroshot, data: PATH}`."


@dataclass(frozen=True)
class Entry:
    task: type[Task]
    config: DatasetConfig
    models: ModelsConfig
    origin: str = ""
    """Prefixes a message about it."""


def read_suite(path: str, defaults: TaskConfig, models: ModelsConfig | None = None) -> list[Entry]:
    """An entry's keys are the flags of its task and models. The command line gives the rest."""
    content = parsing.read_yaml(path, "the suite")
    if isinstance(content, dict):
        if (version := content.pop("format_version", None)) not in (None, str(_FORMAT_VERSION)):
            raise UserError(
                f"{path} has format version {version}, and this hvdclip reads {_FORMAT_VERSION}. "
                "Upgrade hvdclip."
            )
        if set(content) != {"tasks"}:
            raise UserError(f"{path} has the keys {', '.join(map(str, content))}. {_EXAMPLE}")
        content = content["tasks"]
    if not content or not isinstance(content, list):
        raise UserError(f"{path} lists no tasks. {_EXAMPLE}")
    entries, shared = [], parsing.flat_values(defaults)
    for number, raw in enumerate(content, start=1):
        origin = f"{path}, entry {number}: "
        try:
            if not isinstance(raw, dict) or not isinstance(raw.get("task"), str):
                raise UserError(f"it names no task. {_EXAMPLE}")
            task = find_task(raw["task"])
            settings = {key: value for key, value in raw.items() if key != "task"}
            own_models = _models_of(settings, models)
            values = shared | parsing.convert_values(task.config_class, settings)
            entries.append(
                Entry(task, parsing.build(task.config_class, values), own_models, origin)
            )
        except UserError as error:
            raise UserError(f"{origin}{error}") from None
    return entries


def _models_of(settings: dict[str, Any], defaults: ModelsConfig | None) -> ModelsConfig:
    """Takes the keys about models out of `settings`."""
    names = {flag.name for flag in parsing.flags_of(ModelsConfig)}
    keys = [key for key in settings if str(key).lower().lstrip("-").replace("-", "_") in names]
    own = parsing.convert_values(ModelsConfig, {key: settings.pop(key) for key in keys})
    shared = parsing.convert_values(ModelsConfig, parsing.flat_values(defaults) if defaults else {})
    data = next((x for key, x in settings.items() if key in ("train-data", "train_data")), "")
    if "model" in own or holds_only_an_embedding(str(data)):
        # Weights, checkpoints and prompts belong to the command line's own model.
        shared = {k: x for k, x in shared.items() if k in ("trust_remote_code", "fast_path")}
    return parsing.build(ModelsConfig, shared | own)
