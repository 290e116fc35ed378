"""`--force-image-size` and `--force-context-length`, for which open_clip resizes what it loads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from open_clip.model import CLIPTextCfg, CLIPVisionCfg
from timm.layers import to_2tuple
from timm.models import Eva, VisionTransformer

from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError
from hvdclip.models.sizes import require_a_patch


class ForcedSizes:
    """Those that differ from the model's own. It writes them into `model_cfg`, from which a
    checkpoint or an export is built again without the flags."""

    def __init__(self, model_cfg: dict[str, Any], config: ModelConfig) -> None:
        self._vision, text = model_cfg["vision_cfg"], model_cfg.get("text_cfg", {})
        self._is_timm = bool(self._vision.get("timm_model_name"))
        self.side, self.length = config.force_image_size, config.force_context_length
        height, width = to_2tuple(self._vision.get("image_size", CLIPVisionCfg.image_size))
        if self.side == height == width:
            self.side = None
        if self.length == text.get("context_length", CLIPTextCfg.context_length):
            self.length = None
        if self.side:
            if height != width:
                raise UserError(
                    "--force-image-size is for a model that reads square images. Leave it out."
                )
            if not self._is_timm and self._vision.get("patch_size"):
                require_a_patch(self.side, max(to_2tuple(self._vision["patch_size"])))
            self._vision["image_size"] = self.side
        for part in (text, model_cfg.get("multimodal_cfg", {})) if self.length else ():
            part["context_length"] = self.length

    def options(self) -> dict[str, int | None]:
        """For `create_model`. A timm tower loads only weights of its present size."""
        side = None if self._is_timm else self.side
        return {"force_image_size": side, "force_context_length": self.length}

    def finish(self, network: Any, tokenizer: Any) -> None:
        """Once the weights are loaded. Towers without a plain table of positions are tried."""
        if self.side and not hasattr(network.visual, "positional_embedding"):
            with _trial(network, f"--force-image-size {self.side}"):
                if self._is_timm:
                    self._resize_timm(network.visual, self.side)
                network.encode_image(torch.zeros(1, 3, self.side, self.side))
        if self.length and hasattr(getattr(network, "text", None), "config"):
            with _trial(network, f"--force-context-length {self.length}"):
                network.encode_text(tokenizer(["a " * self.length]))

    def _resize_timm(self, visual: Any, side: int) -> None:
        if isinstance(visual.trunk, VisionTransformer | Eva):
            arguments = self._vision.get("timm_model_kwargs") or {}
            self._vision["timm_model_kwargs"] = arguments | {"img_size": side}
        elif hasattr(visual.trunk, "set_input_size"):  # Swin would also change its windows.
            raise UserError(
                f"--force-image-size cannot resize timm's {type(visual.trunk).__name__}. Leave "
                "it out."
            )
        visual.set_input_size((side, side))
        visual.preprocess_cfg["size"] = (side, side)


@contextlib.contextmanager
def _trial(network: Any, flag: str) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        with torch.no_grad():
            yield
    except (RuntimeError, AssertionError, IndexError, ValueError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UserError(f"the model cannot run with {flag} ({cause}). Give another size.") from None
    for module, mode in modes.items():
        module.training = mode
