"""The model card: how to load an export, how it was trained and what it scored."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import yaml

from hvdclip.config.yaml_files import read_yaml
from hvdclip.data.modalities.registry import find_modality
from hvdclip.errors import UserError
from hvdclip.export.layout import Layout
from hvdclip.export.source import Source
from hvdclip.models.base import TwoTowerModel
from hvdclip.runs import checkpoints
from hvdclip.runs.amendments import amendments_of, describe_changes, flags_replaced_since
from hvdclip.runs.layout import read_identity, read_records

_NOT_THESE_WEIGHTS = (
    "These figures were recorded in training. They do not describe a mix or an average of the "
    "weights, unless their name says so."
)


def model_card(
    name: str, model: TwoTowerModel, library: str, layout: Layout, source: Source
) -> str:
    header = {
        "library_name": library,
        "pipeline_tag": "feature-extraction",
        "tags": ["contrastive-learning", "hvdclip"],
    }
    modality = find_modality(model.a.modality)
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_code(name)}",
        f"It embeds {modality.plural} and texts in one space, where matching pairs have "
        "a high cosine similarity."
        if not modality.is_text
        else "It embeds texts, so that matching pairs have a high cosine similarity.",
        f'```python\nfolder = "."\n\n{layout.usage()}\n```',
        *layout.notes(),
    ]
    learned = {key: f"{x.item():.6g}" for key, x in model.loss_arguments().items()}
    is_changed = bool(source.choice.given())
    if source.checkpoint or is_changed:
        sections.append(f"It holds {source.describe()}. {source.about_the_best()}".strip())
    if start := source.choice.interpolate_from:
        names = filter(None, [start, source.choice.interpolate_pretrained])
        sections.append(
            f"The starting weights are those of {_code(' '.join(map(_public, names)))}."
        )
    if source.checkpoint:
        sections += _history(source.checkpoint, {} if is_changed else learned, is_changed)
    return "\n\n".join(sections) + "\n"


def _history(checkpoint: Path, learned: dict[str, str], is_changed: bool) -> list[str]:
    manifest = json.loads((checkpoint / checkpoints.MANIFEST).read_bytes())
    run, step, identity = checkpoint.parents[1], manifest["step"], manifest["run"]
    settings = _data_of(run, identity) | identity["settings"]
    settings["global_batch_size"] = identity["global_batch_size"]
    flags = {f"--{key.replace('_', '-')}": _public(x) for key, x in settings.items()}
    sections = [
        "## Training",
        f"Trained with hvdclip for {step:,} of {identity['steps']:,} steps, on "
        f"{identity['samples']:,} samples. Other settings were at their defaults.",
        _table(("Setting", "Value"), flags),
        *_amendments(identity, step),
        "## Results",
        *[_NOT_THESE_WEIGHTS] * is_changed,
    ]
    earlier = [x for x in read_records(run, "metrics") if x["step"] == step and x.get("loss")]
    last = {"loss": f"{earlier[0]['loss']:.4g}"} if earlier else {}
    sections += [f"Training, at step {step:,}:", _table(("Name", "Value"), last | learned)]
    newest = {x["name"]: x for x in read_records(run, "results") if x["step"] <= step}
    for name, record in newest.items():
        numbers = {
            k: f"{x:.4g}" for k, x in record["metrics"].items() if isinstance(x, int | float)
        }
        sections += [
            f"The evaluation {_code(name)}, at step {record['step']:,}:",
            _table(("Metric", "Value"), numbers),
        ]
    return sections


def _amendments(identity: dict[str, Any], step: int) -> list[str]:
    sections = []
    for amendment in amendments_of(identity):
        changes = {
            name: {when: x if x is None else _public(x) for when, x in change.items()}
            for name, change in amendment["changes"].items()
        }
        later = ", which these weights have not passed" * (amendment["step"] >= step)
        sections.append(
            f"The run was amended after step {amendment['step']:,}{later}: "
            f"{_code(describe_changes(changes))}."
        )
    return sections


def _data_of(run: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint may have been copied out of its run."""
    try:
        settings = read_yaml(run / "config.yaml", "the run's settings")
        settings |= flags_replaced_since(identity, read_identity(run))
        return {k: x for k, x in settings.items() if k.endswith("_data") and x}
    except (UserError, TypeError):
        return {}


def _public(value: Any) -> str:
    """A card gets published, so an address or an absolute path keeps only its last name."""
    if isinstance(value, dict):
        return " ".join(f"{name}={_public(x)}" for name, x in value.items())
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    parts = re.split(r"(::|\+hf:)", text)
    return "".join(
        re.split(r"[/@]", part.partition("?")[0].rstrip("/"))[-1]
        if re.search(r"(^|:)[/~]", part)
        else part
        for part in parts
    )


def _table(titles: tuple[str, str], rows: dict[str, str]) -> str:
    cells = (map(_code, row) for row in rows.items())
    lines = [titles, ("---", "---"), *([x.replace("|", r"\|") for x in row] for row in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _code(text: str) -> str:
    """A span in which nothing is markup."""
    return "`" + (" ".join(text.replace("`", "'").split()) or " ") + "`"
