"""`hvdclip search`: the rows of an embed folder that are nearest to one query."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.config.inference import SearchCommand
from hvdclip.config.model import EncoderConfig
from hvdclip.data.modalities.registry import find_modality, modality_of
from hvdclip.errors import UserError
from hvdclip.evaluation.features.embed_folder import SUMMARY, EmbedFolder
from hvdclip.inference.rebuilding import first_tower, rebuild
from hvdclip.textfiles import read_text

_ROWS_AT_ONCE = 1 << 14


def search(config: SearchCommand) -> list[dict[str, Any]]:
    """Best first. The features are read a piece at a time."""
    folder = EmbedFolder(Path(config.folder))
    if config.captions and "text_features" not in folder.summary.get("shapes", ()):
        raise UserError(f"{folder.path} holds no captions. Leave out --captions.")
    vectors = folder.array("text_features" if config.captions else "features")
    owners = folder.array("text_rows") if config.captions else None
    if owners is None:
        folder.require_rows("features.npy", len(vectors))
    query = F.normalize(_encode_query(config, folder).float(), dim=0)
    if vectors.shape[1:] != query.shape or (owners is not None and len(owners) != len(vectors)):
        raise folder.damaged("the features do not have the shape that the model gives")
    pieces = (vectors[x : x + _ROWS_AT_ONCE] for x in range(0, len(vectors), _ROWS_AT_ONCE))
    cosines = torch.cat([F.normalize(torch.tensor(x, dtype=torch.float32)) @ query for x in pieces])
    if not cosines.isfinite().all():
        raise folder.damaged("some features are not finite")
    best = cosines.argsort(descending=True, stable=True)[: config.top].tolist()
    rows = best if owners is None else owners[best].tolist()
    wanted = set(rows)
    samples = {row: x for row, x in enumerate(folder.samples()) if row in wanted}
    matches = []
    for at, row in zip(best, rows, strict=True):
        sample = samples[row]
        own = (
            slice(None)
            if owners is None
            else slice(n := at - int(np.searchsorted(owners, row)), n + 1)
        )
        matches.append(
            {
                "score": cosines[at].item(),
                "row": row,
                "file": sample.key,
                "labels": [folder.classes[x] for x in sample.labels],
                "captions": list(sample.texts[own]),
            }
            | ({"text": sample.content} if isinstance(sample.content, str) else {})
        )
    return matches


def _encode_query(config: SearchCommand, folder: EmbedFolder) -> Tensor:
    query, made = config.query, folder.provenance
    is_file = os.path.isfile(query)
    if not is_file and modality_of(query) and (" " not in query or "/" in query):
        raise UserError(f"there is no file {query}. Check the path.")
    settings = EncoderConfig(compute=config.compute, feature_cache_gb=0)
    encoder = rebuild(made, folder.path / SUMMARY, config.recorded, settings)
    tower = first_tower(encoder, made)
    holds_texts = find_modality(made.modality or encoder.model.a.modality).is_text
    if holds_texts and not (is_file and modality_of(query)):
        return tower.encode(read_text(query, "the query").strip() if is_file else query)
    if not is_file and not encoder.model.has_text_tower:
        raise UserError(f"{made.model} has no text tower, and {query!r} is no file. Give a file.")
    if made.features != "projected" and is_file == (holds_texts or config.captions):
        raise UserError(
            f"{folder.path} holds pooled features, which cannot be compared between towers. Embed "
            "the data with --features projected."
        )
    if not is_file:
        return tower.encode_text(query)
    if holds_texts and find_modality(encoder.model.a.modality).is_text:
        raise UserError(f"{made.model} reads only texts, and {query} is none. Give a text.")
    return (first_tower(encoder, replace(made, modality=None)) if holds_texts else tower).encode(
        query
    )
