"""A two-tower model of transformers as ONNX."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from hvdclip.export.onnx.graphs import Inputs
from hvdclip.export.onnx.layout import OnnxLayout, Prepare, Side

_USAGE = """\
import numpy as np
import onnxruntime
from transformers import {kind}, AutoTokenizer

processor = {kind}.from_pretrained(f"{{folder}}/preprocessing"{trust})
tokenizer = AutoTokenizer.from_pretrained(f"{{folder}}/preprocessing"{trust})
{modality}_model = onnxruntime.InferenceSession(f"{{folder}}/{modality}.onnx")
text_model = onnxruntime.InferenceSession(f"{{folder}}/text.onnx")
{first}
tokens = tokenizer(["a dog"], **{options!r})
(texts,) = text_model.run(None, dict(tokens))"""

_IMAGE_USAGE = """\
pixels = processor([np.full((480, 640, 3), (255, 0, 0), np.uint8)], return_tensors="np")
(images,) = image_model.run(None, {"pixel_values": pixels["pixel_values"]})"""

_AUDIO_USAGE = """\
rate = processor.sampling_rate
mel = processor([np.sin(np.arange(rate) / 5)], sampling_rate=rate, return_tensors="np")
(clips,) = audio_model.run(None, {"input_features": mel["input_features"][:, :1].astype("f")})"""


class TransformersOnnx(OnnxLayout):
    def __init__(self, model: Any, *, trust_remote_code: bool) -> None:
        super().__init__(model, trust_remote_code=trust_remote_code)
        self._reads_audio = model.a.modality == "audio"
        self._processor = "ClapFeatureExtractor" if self._reads_audio else "AutoImageProcessor"
        self._tokenizing = {
            "padding": "max_length" if model.b.reads_padding else "longest",
            "padding_side": "right",
            "truncation": True,
            "return_attention_mask": not model.b.reads_padding,
            "return_token_type_ids": False,
            "return_tensors": "np",
        }

    def write(self, folder: Path) -> None:
        """hvdclip crops every clip, so it never fuses. A graph could not branch on that."""
        fusing = [x for x in self.model.network.modules() if getattr(x, "enable_fusion", False)]
        for module in fusing:
            module.enable_fusion = False
        try:
            super().write(folder)
        finally:
            for module in fusing:
                module.enable_fusion = True

    def sides(self) -> tuple[Side, Side]:
        first = Side(f"{self.model.a.modality}.onnx", self._encode_content)
        return first, Side("text.onnx", self._encode_text, not self.model.b.reads_padding)

    def _encode_content(self, values: Tensor) -> Tensor:
        tower = self.model.a
        if self._reads_audio:
            pooled = tower.encoder(input_features=values).pooler_output
        else:
            pooled = tower.encoder(pixel_values=values).pooler_output
        return pooled if tower.projection is None else tower.projection(pooled)

    def _encode_text(self, *inputs: Tensor) -> Tensor:
        return self.model.b.encode(dict(zip(("input_ids", "attention_mask"), inputs, strict=False)))

    def write_preprocessing(self, folder: Path) -> None:
        self.model.save_architecture(folder)

    def read_preprocessing(self, folder: Path) -> tuple[Prepare, Prepare]:
        trust = {"trust_remote_code": self.trust_remote_code}
        processor = getattr(transformers, self._processor).from_pretrained(folder, **trust)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **trust)

        def prepare_images(images: list[Any]) -> Inputs:
            return {"pixel_values": processor(images, return_tensors="np")["pixel_values"]}

        def prepare_audio(clips: list[Any]) -> Inputs:
            mel = processor(clips, sampling_rate=processor.sampling_rate, return_tensors="np")
            # For a model with fusion there are four channels, which are equal for a short clip.
            return {"input_features": mel["input_features"][:, :1].astype("f")}

        first = prepare_audio if self._reads_audio else prepare_images
        return first, lambda texts: dict(tokenizer(texts, **self._tokenizing))

    def usage(self) -> str:
        return _USAGE.format(
            kind=self._processor,
            trust=", trust_remote_code=True" * self.trust_remote_code,
            modality=self.model.a.modality,
            first=_AUDIO_USAGE if self._reads_audio else _IMAGE_USAGE,
            options=self._tokenizing,
        )

    def notes(self) -> list[str]:
        if not self._reads_audio:
            return super().notes()
        seconds = self.model.a.processor.max_length_s
        return [*super().notes(), f"Cut a longer clip to its middle {seconds} s, as hvdclip does."]
