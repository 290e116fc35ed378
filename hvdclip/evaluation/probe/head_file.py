"""The file of a fitted head: its weights, its classes, and what makes its features."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from hvdclip.distributed import trees
from hvdclip.errors import UserError
from hvdclip.evaluation import results
from hvdclip.evaluation.features.provenance import Provenance


@dataclass(frozen=True)
class HeadMetadata:
    """The first heads of format version 1 have only `classes` and `features`."""

    classes: list[str]
    features: str | None
    loss: str | None = None
    multi_label: bool | None = None
    provenance: Provenance | None = None
    tower_file: str | None = None
    digest: str | None = None
    """Of the probe that saved it."""


def write_tensors(path: Path, state: dict[str, Tensor], metadata: HeadMetadata) -> None:
    details = {k: getattr(metadata, k) for k in ("loss", "multi_label", "tower_file", "digest")}
    texts = {
        "format_version": str(results.FORMAT_VERSION),
        "classes": json.dumps(metadata.classes),
        "features": metadata.features or "",
        "probe": json.dumps(details),
    }
    if metadata.provenance:
        texts["encoder"] = json.dumps(vars(metadata.provenance))
    tensors = {k: x.contiguous() for k, x in trees.copy_to_cpu(state).items()}
    results.publish(path, save(tensors, texts))


def read_metadata(path: Path) -> HeadMetadata:
    try:
        with safe_open(path, "pt") as file:
            texts = file.metadata()
        if int(texts["format_version"]) > results.FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {texts['format_version']}, and this hvdclip reads up "
                f"to {results.FORMAT_VERSION}. Upgrade hvdclip."
            )
        made = Provenance.read(json.loads(texts["encoder"]), path) if "encoder" in texts else None
        classes, details = map(json.loads, (texts["classes"], texts.get("probe", "{}")))
        return HeadMetadata(
            list(map(str, classes)),
            texts["features"] or None,
            provenance=made,
            **{k: details.get(k) for k in ("loss", "multi_label", "tower_file", "digest")},
        )
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Keep it beside its result, or probe again.") from None
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path} is damaged, or is not a probe's head. Give a file that `hvdclip probe` wrote."
        ) from None
