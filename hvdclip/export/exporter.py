"""Writes an export, loads it again with its library, and keeps it only if the vectors agree."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError

from hvdclip.config.export import ExportConfig
from hvdclip.config.model import ModelConfig
from hvdclip.errors import JobStop, UserError
from hvdclip.export.card import model_card
from hvdclip.export.layout import Layout
from hvdclip.export.staging import staged
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.loading import quiet_transformers
from hvdclip.models.registry import build_model, checkpoint_of
from hvdclip.models.remote_code import remote_code

log = logging.getLogger(__name__)

# Float32 rounding stays near 1e-6 in a large model, and any real mistake is far above this.
_TOLERANCE = 1e-4
_TEXTS = ["A dog barks.", "two red cafés, 3 km apart", "the longest of these texts " * 200]


def export(config: ExportConfig) -> str:
    """Returns a line for the user."""
    output = Path(config.output).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{config.output} exists and is not empty. Remove it, or change --output.")
    checkpoint = checkpoint_of(config.run)  # Chosen once, since the run may still be training.
    source = ModelConfig(
        model=str(checkpoint or config.run),
        pretrained=config.pretrained,
        trust_remote_code=config.trust_remote_code,
    )
    model = build_model(source)
    model.network.eval()
    if not (config.pretrained or ":" in config.run or Path(config.run).exists()):
        log.warning("%s has random weights without --pretrained", config.run)
    library = config.format or model.library
    with quiet_transformers(), remote_code(trusted=config.trust_remote_code):
        layout = _layout_class(model.library, library)(
            model, trust_remote_code=config.trust_remote_code
        )
        card = model_card(output.name, model, library, layout, checkpoint)
        try:
            with staged(output) as folder:
                _write(folder, layout, card)
                difference = _check(model, layout, folder, library)
                layout.point_to(folder, output)
                folder.rename(output)
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(f"cannot write {output}: {cause}. Choose another --output.") from None
    for note in layout.notes():
        log.info(note)
    return f"Wrote {config.output}. Loaded by {library}, its vectors agree to {difference:.0e}."


def _layout_class(own: str, wanted: str) -> type[Layout]:
    if own == wanted == "open_clip":
        from hvdclip.export.for_open_clip import OpenClipLayout

        return OpenClipLayout
    if own == wanted == "transformers":
        from hvdclip.export.for_transformers import TransformersLayout

        return TransformersLayout
    if (own, wanted) == ("open_clip", "transformers"):
        from hvdclip.export.clip_conversion import ConvertedClipLayout

        return ConvertedClipLayout
    if own == "sentence-transformers" and wanted != "open_clip":
        from hvdclip.export.for_sentence_transformers import SentenceTransformersLayout

        return SentenceTransformersLayout
    raise UserError(f"{wanted} cannot load a model of {own}. Leave out --format.")


def _write(folder: Path, layout: Layout, card: str) -> None:
    layout.write(folder)
    layout.point_to(folder, folder)
    (folder / "README.md").write_text(card, encoding="utf-8")
    # safetensors creates its files for their owner alone.
    for path in folder.rglob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)


@torch.no_grad()
def _check(model: TwoTowerModel, layout: Layout, folder: Path, library: str) -> float:
    """The largest difference in any coordinate of a unit vector."""
    contents, prepared = _trial_inputs(model)
    ours = model.a.embed(model.a.collate(prepared)), model.b.embed(model.b.collate(_TEXTS))
    failed = "so the export was removed. Please report this, with the model's name."
    try:
        theirs = layout.embed(folder, contents, _TEXTS)
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise JobStop(f"{library} cannot use what was written ({cause}), {failed}") from None
    unit = torch.nn.functional.normalize(torch.cat(theirs), dim=1)
    difference = float((torch.cat(ours) - unit).abs().max())
    if not difference <= _TOLERANCE:
        raise JobStop(f"{library} gives vectors that differ by {difference:.1e}, {failed}")
    return difference


def _trial_inputs(model: TwoTowerModel) -> tuple[list[Any], list[Any]]:
    """For the first tower: as the library takes them, and as our own preparation leaves them."""
    transform: Any = model.a.transform()
    random = np.random.default_rng(0)
    if model.a.modality == "text":
        return _TEXTS, _TEXTS
    if model.a.modality == "audio":
        lengths = (round(transform.rate * transform.seconds * share) for share in (1, 0.3))
        clips = [random.normal(0, 0.1, length).astype(np.float32) for length in lengths]
        return clips, [transform.transform(clip, transform.rate, None) for clip in clips]
    # At three to one, a centre crop falls on whole pixels however a library rounds.
    shapes = [(100, 300, 3), (300, 100, 3)]
    images = [Image.fromarray(random.integers(0, 256, x, np.uint8)) for x in shapes]
    return images, [transform.transform(image, None) for image in images]
