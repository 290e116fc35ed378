"""Writes small data sets in every layout, and reads sources back."""

import csv
import io
import tarfile

import numpy as np
from PIL import Image

from hvdclip.config.data import ReadConfig
from hvdclip.data.dataset import Dataset, DatasetInfo
from hvdclip.data.opening import open_dataset
from hvdclip.data.sample import BadSample, Sample


class Counting(Dataset):
    """Any number of samples, each the text of its own number."""

    info = DatasetInfo(layout="numbers", modality="text", fingerprint="")

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def read(self, index):
        return Sample(str(index), str(index), ("a", "b", "c"), tuple("xyz"[: index % 4]))

    def locate(self, index):
        return "numbers", str(index)


def noise(seed, size=(40, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels)


def encode(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def make_pairs(count):
    return [(encode(noise(n)), f"picture number {n}") for n in range(count)]


def write_files(folder, files):
    for name, content in dict(files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_tar(path, members, kind=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=kind) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def members_of(pairs, start=0):
    return [
        member
        for n, (picture, caption) in enumerate(pairs, start)
        for member in [(f"{n:06d}.jpg", picture), (f"{n:06d}.txt", caption)]
    ]


def write_shards(folder, pairs, each):
    for number, start in enumerate(range(0, len(pairs), each)):
        write_tar(folder / f"{number:05d}.tar", members_of(pairs[start : start + each], start))
    return folder


def write_table(folder, pairs, name="pairs.csv", **dialect):
    write_files(folder, {f"img/{n}.jpg": picture for n, (picture, _) in enumerate(pairs)})
    with open(folder / name, "w", newline="", encoding="utf-8") as file:
        rows = [(f"img/{n}.jpg", caption) for n, (_, caption) in enumerate(pairs)]
        csv.writer(file, **dialect).writerows([("filepath", "title"), *rows])
    return folder / name


def opened(spec, split=None, modality=None, **config):
    return open_dataset(str(spec), ReadConfig(**config), split=split, modality=modality)


def samples_of(source):
    """Each sample, or the reason why it is bad."""
    found = []
    for index in range(len(source)):
        try:
            found.append(source.read(index))
        except BadSample as defect:
            found.append(str(defect))
    return found


def pairs_of(source):
    return [x if isinstance(x, str) else (x.content, *x.texts) for x in samples_of(source)]


def tone(rate, seconds):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def sound(waveform, rate, kind="WAV"):
    import soundfile

    soundfile.write(buffer := io.BytesIO(), waveform, rate, format=kind)
    return buffer.getvalue()


def video(frames, container="mp4", codec="libx264"):
    from tests.jobs import require

    require("av")
    import av

    with av.open(buffer := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=25, options={"g": "10", "bf": "2", "crf": "8"})
        stream.width, stream.height = frames[0].size
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_image(frame)))
        output.mux(stream.encode())
    return buffer.getvalue()
