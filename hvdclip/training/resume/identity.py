"""What makes a run that run: the settings and data that cannot change when it is continued."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdclip.config.parsing import build, flags_of, flat_values
from hvdclip.config.training import TrainConfig
from hvdclip.data.dataset import Dataset
from hvdclip.runs.libraries import library_versions
from hvdclip.training.defaults import FIRST_DEFAULTS, FIRST_PRESETS, TEMPERATURE, defaults_of
from hvdclip.training.resume.amendable import AMENDABLE_FLAGS

Identity = dict[str, Any]


def with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> TrainConfig:
    typed = {name: tuple(x) if isinstance(x, list) else x for name, x in defaults.items()}
    config = build(TrainConfig, typed | dict(given))
    if TEMPERATURE not in defaults or TEMPERATURE in config.loss.options():
        return config
    options = (*config.loss.loss_options, f"{TEMPERATURE}={defaults[TEMPERATURE]}")
    return replace(config, loss=replace(config.loss, loss_options=options))


def run_folder(given: Mapping[str, Any]) -> Path:
    """The default name depends on the given flags alone, so the same command finds its run again,
    in any release."""
    config = with_defaults(given, FIRST_DEFAULTS)
    if config.run.name is not None:
        return Path(config.run.logs) / config.run.name
    values = flat_values(config)
    shaping = ["train_data", "global_batch_size", "batch_size", "accum_freq", "epochs", "steps"]
    chosen = _settings(config, FIRST_DEFAULTS) | {name: values[name] for name in shaping}
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]
    model = re.sub(r"[^\w.-]+", "-", Path(config.model.model).name).strip("-.")
    return Path(config.run.logs) / f"{model}-{digest}"


def identify(config: TrainConfig, dataset: Dataset, defaults: dict[str, Any]) -> Identity:
    """What the settings and the data tell, before the workers have met."""
    values = flat_values(config)
    return {
        "settings": _settings(config, defaults | dict.fromkeys(FIRST_PRESETS)),
        "defaults": defaults,
        "amendable_flags": {name: values[name] for name in AMENDABLE_FLAGS},
        "data": dataset.info.fingerprint,
        "samples": len(dataset),
        "libraries": library_versions(),
    }


def _settings(config: TrainConfig, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those that shape the weights, and differ from `defaults`."""
    values = flat_values(config)
    names = (flag.name for flag in flags_of(TrainConfig) if flag.metadata["trajectory"])
    settings = {name: values[name] for name in names if values[name] != defaults.get(name)}
    if config.batch.fixed_micro_batches:
        settings["batch_size"] = config.batch.batch_size
    return settings


def changed_settings(stored: Identity, current: Identity) -> list[str]:
    """In words. A model's files may have moved."""
    before, now = (defaults_of(x) | x["settings"] for x in (stored, current))
    old_files = stored.get("model_files", {})
    same_files = {k for k, x in current["model_files"].items() if x and old_files.get(k) == x}
    return [
        f"{flag.spelling} was {before.get(flag.name)}, and is {now.get(flag.name)} now"
        for flag in flags_of(TrainConfig)
        if flag.metadata["trajectory"] or (flag.name == "batch_size" and now["fixed_micro_batches"])
        if before.get(flag.name) != now.get(flag.name) and flag.name not in same_files
    ]


def differences(stored: Identity, current: Identity) -> list[str]:
    """In words. The items, shapes and optimiser are recorded for users' own objects."""
    found = changed_settings(stored, current)
    found += [f"{k} was {x}, and is {y} now" for k, (x, y) in other_arithmetic(stored, current)]
    old, new = (x.get("items", {}) for x in (stored, current))
    if stored["data"] != current["data"]:
        found.append(
            f"the data has changed ({stored['samples']} samples, now {current['samples']})"
        )
    elif items := [index for index in old if new.get(index, old[index]) != old[index]]:
        found.append(f"the data has changed (item {items[0]} is another)")
    old, new = (x.get("shapes", {}) for x in (stored, current))
    if names := [name for name in old | new if old.get(name) != new.get(name)]:
        was, now = (x.get(names[0], "absent") for x in (old, new))
        found.append(f"the model's {names[0]} was {was}, and is {now} now")
    if not found and stored.get("frozen_weights") != current.get("frozen_weights"):
        found.append("the weights that LoRA leaves frozen are other ones")
    if not found and stored.get("optimizer") != current.get("optimizer"):
        found.append(f"the optimiser was {stored['optimizer']}, and is {current['optimizer']} now")
    if not found and _computes_otherwise(stored, current):
        found.append("the module or the loss computes other values from the same weights and items")
    return found


def other_arithmetic(stored: Identity, current: Identity) -> list[tuple[str, tuple[Any, Any]]]:
    """What differs among the things that the bits of a `--bitwise` run depend on."""
    old, new = (x.get("arithmetic", {}) for x in (stored, current))
    return [(name, (x, new[name])) for name, x in old.items() if new.get(name, x) != x]


def _computes_otherwise(stored: Identity, current: Identity) -> bool:
    """It can be told only from the same start, on the same kind of device."""
    if "trial" not in stored or "trial" not in current:
        return False
    old, new = stored["trial"], current["trial"]
    alike = [stored[x] == current[x] for x in ("start_weights", "libraries")]
    alike += [old[x] == new[x] for x in ("ids", "device")]
    return all(alike) and not all(
        math.isclose(a, b, rel_tol=old["tolerance"], abs_tol=old["tolerance"])
        for a, b in zip(old["values"], new["values"], strict=False)
    )
