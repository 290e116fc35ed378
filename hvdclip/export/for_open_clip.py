"""open_clip's `local-dir:` layout."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import open_clip
import torch
from torch import Tensor

from hvdclip.export.layout import Layout
from hvdclip.models.open_clip.model import TEXT_TOWER
from hvdclip.runs.checkpoints import save_tensors

_USAGE = """\
import open_clip

model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folder}")
tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
vectors = model.eval().encode_text(tokenizer(["a photo of a dog"]), normalize=True)"""


class OpenClipLayout(Layout):
    def write(self, folder: Path) -> None:
        self.model.save_architecture(folder)
        weights = self.model.network.state_dict()
        save_tensors(folder / "open_clip_model.safetensors", weights, {"format": "pt"})

    def point_to(self, folder: Path, location: Path) -> None:
        if self._has_local_text_tower():
            path = folder / "open_clip_config.json"
            content = json.loads(path.read_bytes())
            content["model_cfg"]["text_cfg"]["hf_model_name"] = str(location / TEXT_TOWER)
            path.write_text(json.dumps(content, indent=2))

    def _has_local_text_tower(self) -> bool:
        text_cfg = self.model.model_cfg.get("text_cfg", {})
        return Path(text_cfg.get("hf_model_name") or "").is_absolute()

    def embed(self, folder: Path, contents: list[Any], texts: list[str]) -> tuple[Tensor, Tensor]:
        name = f"local-dir:{folder}"
        network, preprocess = open_clip.create_model_from_pretrained(name)
        pixels = torch.stack([preprocess(image) for image in contents])
        tokens = open_clip.get_tokenizer(name)(texts)
        return network.eval().encode_image(pixels), network.encode_text(tokens)

    def usage(self) -> str:
        return _USAGE

    def notes(self) -> list[str]:
        if not self._has_local_text_tower():
            return []
        return [
            "open_clip finds the text tower by the absolute path `hf_model_name` in "
            "open_clip_config.json. Change it if you move this folder."
        ]
