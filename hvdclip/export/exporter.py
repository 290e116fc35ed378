"""Writes an export, loads it again with its library, and keeps it only if the vectors agree."""

from __future__ import annotations

import importlib.util
import logging
import pkgutil
from pathlib import Path

import torch
from safetensors import SafetensorError

from hvdclip.config.export import ExportConfig
from hvdclip.config.model import ModelConfig
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.modalities.text import TRIAL_TEXTS
from hvdclip.errors import JobStop, UserError
from hvdclip.export.card import model_card
from hvdclip.export.layout import Layout
from hvdclip.export.source import Source, default_output
from hvdclip.export.staging import staged
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.chosen_weights import build_chosen, has_no_weights
from hvdclip.models.loading import quiet_transformers
from hvdclip.models.remote_code import remote_code

log = logging.getLogger(__name__)

# Float32 rounding stays near 1e-6 in a large model, and any real mistake is far above this.
_TOLERANCE = 1e-4
# By the model's library and the export's. Each is imported on use, since its library is slow to.
_LAYOUTS = {
    ("open_clip", "open_clip"): "for_open_clip:OpenClipLayout",
    ("open_clip", "transformers"): "clip_conversion:ConvertedClipLayout",
    ("transformers", "transformers"): "for_transformers:TransformersLayout",
    **dict.fromkeys(
        [("sentence-transformers", x) for x in ("sentence-transformers", "transformers")],
        "for_sentence_transformers:SentenceTransformersLayout",
    ),
    ("open_clip", "onnx"): "onnx.for_open_clip:OpenClipOnnx",
    ("transformers", "onnx"): "onnx.for_transformers:TransformersOnnx",
    ("sentence-transformers", "onnx"): "onnx.for_text:TextOnnx",
}
_ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def export(config: ExportConfig) -> str:
    """Returns a line for the user."""
    if config.format == "onnx":
        _require_onnx()
    source = Source.find(config)
    named = config.output or default_output(config, source)
    output = Path(named).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{named} exists and is not empty. Remove it, or change --output.")
    chosen = ModelConfig(
        model=str(source.checkpoint or config.run),
        pretrained=config.pretrained,
        trust_remote_code=config.trust_remote_code,
        fast_path=config.fast_path,
    )
    model = build_chosen(chosen, source.choice)
    model.require_text_tower()
    model.network.eval()
    if has_no_weights(config.run, config.pretrained):
        log.warning("%s has random weights without --pretrained", config.run)
    _log_source(config, source)
    library = config.format or model.library
    loader = "onnxruntime" if library == "onnx" else library
    with quiet_transformers(), remote_code(trusted=config.trust_remote_code):
        layout = _layout_class(model.library, library)(
            model, trust_remote_code=config.trust_remote_code
        )
        card = model_card(output.name, model, library, layout, source)
        try:
            with staged(output) as folder:
                _write(folder, layout, card)
                difference = _check(model, layout, folder, loader)
                layout.point_to(folder, output)
                folder.rename(output)
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(f"cannot write {output}: {cause}. Choose another --output.") from None
    for note in layout.notes():
        log.info(note)
    return f"Wrote {named}. Loaded by {loader}, its vectors agree to {difference:.0e}."


def _require_onnx() -> None:
    if missing := [x for x in _ONNX_PACKAGES if importlib.util.find_spec(x) is None]:
        raise UserError(
            f"--format onnx needs {', '.join(missing)}. Run `pip install {' '.join(missing)}`, or "
            "install hvdclip with its extra `onnx`."
        )


def _log_source(config: ExportConfig, source: Source) -> None:
    if source.checkpoint or source.choice.given():
        log.info("%s", f"Exporting {source.describe()}. {source.about_the_best()}".strip())
    if source.best not in (None, source.step) and not config.checkpoint:
        log.warning("this is not the run's best checkpoint. For that one, use --checkpoint best.")
    if source.is_best_by_average and source.step and not source.choice.ema:
        log.warning("the run's --best-metric scores the averaged weights. For those, add --ema.")


def _layout_class(own: str, wanted: str) -> type[Layout]:
    if (own, wanted) not in _LAYOUTS:
        raise UserError(f"{wanted} cannot load a model of {own}. Leave out --format.")
    return pkgutil.resolve_name(f"{__package__}.{_LAYOUTS[own, wanted]}")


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
    contents, prepared = find_modality(model.a.modality).trial_inputs(model.a.transform())
    ours = model.a.embed(model.a.collate(prepared)), model.b.embed(model.b.collate(TRIAL_TEXTS))
    failed = "so the export was removed. Please report this, with the model's name."
    try:
        theirs = layout.embed(folder, contents, TRIAL_TEXTS)
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise JobStop(f"{library} cannot use what was written ({cause}), {failed}") from None
    unit = torch.nn.functional.normalize(torch.cat(theirs, dim=-2), dim=-1)
    difference = float((torch.cat(ours) - unit).abs().max())
    if not difference <= _TOLERANCE:
        raise JobStop(f"{library} gives vectors that differ by {difference:.1e}, {failed}")
    return difference
