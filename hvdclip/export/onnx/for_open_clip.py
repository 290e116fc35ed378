"""An open_clip model as ONNX."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import open_clip
from open_clip.transform import PreprocessCfg, image_transform_v2

from hvdclip.export.onnx.layout import OnnxLayout, Prepare, Side

_USAGE = """\
import json

import onnxruntime
import open_clip
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image

with open(f"{folder}/preprocessing/open_clip_config.json") as file:
    preprocess = image_transform_v2(PreprocessCfg(**json.load(file)["preprocess_cfg"]), False)
tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}/preprocessing")
image_model = onnxruntime.InferenceSession(f"{folder}/image.onnx")
text_model = onnxruntime.InferenceSession(f"{folder}/text.onnx")
pixels = preprocess(Image.new("RGB", (640, 480), "red"))[None]
(images,) = image_model.run(None, {"pixel_values": pixels.numpy()})
(texts,) = text_model.run(None, {"input_ids": tokenizer(["a dog"]).numpy()})"""


class OpenClipOnnx(OnnxLayout):
    def sides(self) -> tuple[Side, Side]:
        network = self.model.network
        return Side("image.onnx", network.encode_image), Side("text.onnx", network.encode_text)

    def write_preprocessing(self, folder: Path) -> None:
        self.model.save_architecture(folder)

    def read_preprocessing(self, folder: Path) -> tuple[Prepare, Prepare]:
        settings = json.loads((folder / "open_clip_config.json").read_bytes())["preprocess_cfg"]
        preprocess = image_transform_v2(PreprocessCfg(**settings), is_train=False)
        tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
        return (
            lambda images: {"pixel_values": np.stack([preprocess(x) for x in images])},
            lambda texts: {"input_ids": tokenizer(texts).numpy()},
        )

    def usage(self) -> str:
        return _USAGE
