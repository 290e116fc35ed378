"""Published backbones: their features beside their own libraries', and probes beside scikit-learn.

    python benchmarks/single_towers.py FOLDER

The images are the first 2,000 and 1,000 of Fashion-MNIST's splits. For Whisper, the task is to tell
the language of a spoken description of a Tux Paint stamp (Debian's `tuxpaint-stamps-default`).
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
import timm
import torch
import transformers
from PIL import Image
from probe_study import write_folders
from sklearn.linear_model import LogisticRegression
from tux_paint_speech import STAMPS

import hvdclip

LANGUAGES = ("be", "bg", "ca", "es", "fr", "ro", "ru")
COMPARED = 64


def write_speech(folder: Path) -> None:
    for language in LANGUAGES:
        for number, file in enumerate(sorted(STAMPS.rglob(f"*_desc_{language}.ogg"))[:120]):
            path = folder / ("train", "test")[number % 2] / language / f"{number:03}.wav"
            path.parent.mkdir(parents=True, exist_ok=True)
            waveform, rate = soundfile.read(file, always_2d=True)
            soundfile.write(path, soxr.resample(waveform.mean(1), rate, 16_000), 16_000, "FLOAT")


def by_timm(name, files):
    network = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return network(torch.stack([transform(Image.open(x).convert("RGB")) for x in files]))


def by_dinov2(name, files):
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    inputs = processor([Image.open(x).convert("RGB") for x in files], return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output


def by_whisper(name, files):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    clips = [soundfile.read(x, dtype="float32")[0] for x in files]
    inputs = extractor(clips, sampling_rate=16_000, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name).encoder(**inputs).last_hidden_state.mean(1)


def compare(model: str, peer, data: Path, folder: Path) -> None:
    arrays = {}
    for split in ("train", "test"):
        hvdclip.embed(model=model, data=data / split, features="pooled", output=folder / split)
        arrays[split] = [np.load(folder / split / f"{x}.npy") for x in ("features", "labels")]
    with torch.no_grad():
        theirs = peer(model.partition(":")[2], sorted(data.glob("test/*/*"))[:COMPARED])
    difference = np.abs(theirs.numpy() - arrays["test"][0][:COMPARED]).max()
    result = hvdclip.probe(model=model, train_data=data / "train", test_data=data / "test")
    # At a weak strength, scikit-learn's L-BFGS stops well short of the minimum, even at tol=1e-7.
    classifier = LogisticRegression(
        C=1 / result["strength"], tol=1e-12, solver="newton-cg", max_iter=1000
    )
    vectors, labels = arrays["train"]
    score = classifier.fit(vectors.astype(np.float64), labels).score(*arrays["test"])
    print(
        f"{model}: features differ by at most {difference:.1e}; at strength "
        f"{result['strength']:.3g}, {result['metrics']['lp_acc1']:.2%}, scikit-learn {score:.2%}",
        flush=True,
    )


def main() -> None:
    folder = Path(sys.argv[1])
    write_folders(folder / "images", {"train": 2000, "test": 1000})
    write_speech(folder / "speech")
    compare("timm:resnet18.a1_in1k", by_timm, folder / "images", folder / "resnet")
    compare("hf:facebook/dinov2-small", by_dinov2, folder / "images", folder / "dinov2")
    compare("hf:openai/whisper-tiny", by_whisper, folder / "speech", folder / "whisper")


if __name__ == "__main__":
    main()
