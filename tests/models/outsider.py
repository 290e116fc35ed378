"""Embeds with each export as a user of its library would. hvdclip cannot be imported here.

python outsider.py JOBS.json
"""

import json
import sys
from pathlib import Path

sys.modules["hvdclip"] = None

import numpy as np  # noqa: E402
import soundfile  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402


def embed(job):
    """It starts from the model card's own example."""
    folder, texts = job["folder"], job["texts"]
    example = Path(folder, "README.md").read_text().split("```python")[1].split("```")[0]
    exec(example.replace('folder = "."', ""), names := {"folder": folder})
    model, processor = names["model"], names.get("processor")
    if "queries" in names:
        return model.encode_query(texts), model.encode_document(texts)
    if "preprocess" in names:
        pixels = names["preprocess"](Image.open(job["file"]))[None]
        return model.encode_image(pixels), model.encode_text(names["tokenizer"](texts))
    if job["file"].endswith(".wav"):
        waveform, rate = soundfile.read(job["file"])
        inputs = processor(audio=waveform, sampling_rate=rate, return_tensors="pt")
        inputs["is_longer"].zero_()
        first = model.get_audio_features(**inputs.to(torch.float32))
    else:
        first = model.get_image_features(
            **processor(images=Image.open(job["file"]), return_tensors="pt")
        )
    padding = "max_length" if model.config.model_type == "siglip" else "longest"
    tokens = processor(text=texts, padding=padding, truncation=True, return_tensors="pt")
    return first.pooler_output, model.get_text_features(**tokens).pooler_output


with torch.no_grad():
    for job in json.loads(Path(sys.argv[1]).read_text()):
        vectors = np.concatenate([np.asarray(x) for x in embed(job)])
        np.save(f"{job['folder']}.npy", vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
