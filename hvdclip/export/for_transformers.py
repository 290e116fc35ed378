"""A folder for transformers' `AutoModel` and `AutoProcessor`."""

from __future__ import annotations

import inspect
import shutil
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from hvdclip.export.layout import Layout
from hvdclip.models import portable

_USAGE = """\
from transformers import AutoModel, AutoProcessor

model = AutoModel.from_pretrained(folder{trust})
processor = AutoProcessor.from_pretrained(folder{options})
tokens = processor(text=["a dog"], padding={padding!r}, truncation=True, return_tensors="pt")
vectors = model.get_text_features(**tokens).pooler_output"""

_PROCESSORS = {
    "clip": "CLIPProcessor",
    "siglip": "SiglipProcessor",
    "chinese_clip": "ChineseCLIPProcessor",
    "clap": "ClapProcessor",
    "hvdclip_tiny_audio": "ClapProcessor",
    "hvdclip_timm_text": "VisionTextDualEncoderProcessor",
}


def _image_features(network: Any, processor: Any, images: list[Any]) -> Any:
    return network.get_image_features(**processor(images=images, return_tensors="pt"))


def _audio_features(network: Any, processor: Any, clips: list[Any]) -> Any:
    rate = processor.feature_extractor.sampling_rate
    inputs = processor(audio=clips, sampling_rate=rate, return_tensors="pt")
    # With fusion, the processor calls one clip at random too long when none is.
    return network.get_audio_features(
        inputs["input_features"].float(), is_longer=inputs["is_longer"].zero_()
    )


# transformers' own way to call the tower of each modality.
_FIRST_TOWERS = {"image": _image_features, "audio": _audio_features}


class TransformersLayout(Layout):
    def __init__(self, model: Any, *, trust_remote_code: bool) -> None:
        super().__init__(model, trust_remote_code=trust_remote_code)
        self._brings_code = type(model.network).__module__.startswith(portable.__name__)
        self._padding = "max_length" if model.b.reads_padding else "longest"
        self.processor_options: dict[str, Any] = {}
        if self._brings_code or trust_remote_code:
            self.processor_options["trust_remote_code"] = True

    def write(self, folder: Path) -> None:
        model, network = self.model, self.model.network
        if self._brings_code:
            code = Path(shutil.copy(inspect.getfile(type(network)), folder))
            network.config.auto_map = {
                "AutoConfig": f"{code.stem}.{type(network.config).__name__}",
                "AutoModel": f"{code.stem}.{type(network).__name__}",
            }
        network.save_pretrained(folder, state_dict=model.own_weights())
        model.b.forget_last_call()
        if model.b.reads_padding:
            tokenizer = model.b.tokenizer  # So that by default it gives no attention mask.
            tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
        kind = _PROCESSORS[network.config.model_type]
        getattr(transformers, kind)(model.a.processor, model.b.tokenizer).save_pretrained(folder)
        # Releases before 5 look for it in a file of its own.
        model.a.processor.save_pretrained(folder)

    def embed(self, folder: Path, contents: list[Any], texts: list[str]) -> tuple[Tensor, Tensor]:
        kind = transformers.AutoModel
        network = kind.from_pretrained(folder, trust_remote_code=self._brings_code)
        options = {"trust_remote_code": False} | self.processor_options
        processor = transformers.AutoProcessor.from_pretrained(folder, **options)
        first = _FIRST_TOWERS[self.model.a.modality](network, processor, contents)
        tokens = processor(text=texts, padding=self._padding, truncation=True, return_tensors="pt")
        return first.pooler_output, network.get_text_features(**tokens).pooler_output

    def usage(self) -> str:
        return _USAGE.format(
            trust=", trust_remote_code=True" * self._brings_code,
            options="".join(f", {key}={x!r}" for key, x in self.processor_options.items()),
            padding=self._padding,
        )

    def notes(self) -> list[str]:
        notes = []
        if self._brings_code:
            notes.append(
                "transformers has no class for this architecture, so the folder holds its code, "
                "and loads with trust_remote_code=True."
            )
        own = self.model.own_weights()
        added = {x.partition(".")[0] for x in self.model.network.state_dict() if x not in own}
        if added:
            notes.append(
                f"Only the loss used {', '.join(sorted(added))}, for which the class has no place. "
                "To train on with them, start from the run."
            )
        return notes
