"""What makes a run that run: the settings and data that cannot change when it is continued."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from hvdclip.config.parsing import flags_of, flat_values
from hvdclip.config.training import TrainConfig
from hvdclip.data.source import Source
from hvdclip.errors import UserError

Identity = dict[str, Any]


def run_folder(config: TrainConfig) -> Path:
    """The default name depends on the command alone, so the same command finds its run again."""
    if config.run.name is not None:
        return Path(config.run.logs) / config.run.name
    values = flat_values(config)
    shaping = ["train_data", "global_batch_size", "batch_size", "accum_freq", "epochs", "steps"]
    chosen = _settings(config) | {name: values[name] for name in shaping}
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]
    model = re.sub(r"[^\w.-]+", "-", Path(config.model.model).name).strip("-.")
    return Path(config.run.logs) / f"{model}-{digest}"


def identify(config: TrainConfig, source: Source) -> Identity:
    """All that is known before the workers have met."""
    return {"settings": _settings(config), "data": source.info.fingerprint, "samples": len(source)}


def _settings(config: TrainConfig) -> dict[str, Any]:
    """Only those that differ from their defaults, so that a later release may add flags."""
    values = flat_values(config)
    settings = {
        flag.name: values[flag.name]
        for flag in flags_of(TrainConfig)
        if flag.metadata["trajectory"] and values[flag.name] != _plain(flag.default)
    }
    if config.batch.fixed_micro_batches:
        settings["batch_size"] = config.batch.batch_size
    return settings


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def refuse_changes(stored: Identity, current: Identity, run: Path) -> None:
    """Compares what `current` holds."""
    flags = {flag.name: flag for flag in flags_of(TrainConfig)}
    before, now = stored["settings"], current["settings"]
    changes = [
        f"{flags[name].spelling} was {before.get(name, flags[name].default)}, "
        f"and is {now.get(name, flags[name].default)} now"
        for name in flags
        if before.get(name) != now.get(name)
    ]
    if stored["data"] != current["data"]:
        changes.append(
            f"the data has changed ({stored['samples']} samples, now {current['samples']})"
        )
    for name, words in [("global_batch_size", "--global-batch-size"), ("steps", "the step count")]:
        if name in current and stored[name] != current[name]:
            changes.append(f"{words} was {stored[name]}, and is {current[name]} now")
    if changes:
        raise UserError(
            f"this would not continue the run in {run}: {'; '.join(changes)}. Undo that, or "
            f"choose a new --name (with --model {run} to start from its weights)."
        )
