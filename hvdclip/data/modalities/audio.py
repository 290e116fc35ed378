"""Audio clips, decoded into a mono waveform of the rate and length that a tower reads."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
from PIL import Image

from hvdclip.data.batch import Transform
from hvdclip.data.modalities import aac
from hvdclip.data.modalities.audio_augmentation import AudioAugmentation
from hvdclip.data.modalities.base import Draw, Modality
from hvdclip.data.sample import BadSample, Content, decoding
from hvdclip.errors import unknown_name

FILLS = ("pad", "repeat", "repeatpad")
MAX_VALUES = 1 << 29  # Channels times frames: an hour and a half of stereo at 48 kHz.
# Seeking in these lands on the exact frame, so a long recording is decoded only where it is used.
_SEEKABLE = ("WAV", "WAVEX", "FLAC", "AIFF")
_CHUNK_FRAMES = 1 << 16
_MOST_CHANNELS = 8
_MAGIC = (b"fLaC", b"OggS", b"ID3", b"\xff\xfb", b"FORM")


class AudioModality(Modality):
    name, noun = "audio", "audio clip"
    suffixes = ("wav", "flac", "ogg", "oga", "opus", "mp3", "aif", "aiff", "m4a", "aac")
    columns = ("audio",)

    def recognises(self, content: bytes) -> bool:
        return content.startswith(_MAGIC) or content[8:12] == b"WAVE" or aac.is_aac(content)

    def measure(self, content: Content) -> dict[str, float]:
        assert isinstance(content, bytes)
        return _sizes(*_decode(content, MAX_VALUES, 0))

    def measure_decoded(self, decoded: Any) -> dict[str, float]:
        return _sizes(*_waveform_and_rate(decoded))

    def apply(self, transform: AudioTransform, decoded: Any, random: Random | None) -> np.ndarray:
        """`decoded` is an array that `as_waveform` takes, and its sample rate."""
        return transform.transform(*_waveform_and_rate(decoded), random)

    def preview(self, image: Transform) -> tuple[Transform, Draw]:
        return AudioTransform(16_000, 10), _draw_waveform

    def trial_inputs(self, transform: AudioTransform) -> tuple[list[Any], list[Any]]:
        random = np.random.default_rng(0)
        lengths = (round(transform.rate * transform.seconds * share) for share in (1, 0.3))
        clips = [random.normal(0, 0.1, length).astype(np.float32) for length in lengths]
        return clips, [transform.transform(clip, transform.rate, None) for clip in clips]


@dataclass(frozen=True)
class AudioTransform:
    """Gives float32 [round(rate * seconds)].

    A longer clip is cropped at random in training, and in the middle otherwise. A shorter one is
    followed by silence (`pad`), repeated to the end (`repeat`), or repeated as many whole times
    as fit and then padded (`repeatpad`).
    """

    rate: int
    seconds: float
    fill: str = "repeatpad"
    augmentation: AudioAugmentation = field(default_factory=AudioAugmentation)

    def __post_init__(self) -> None:
        if self.fill not in FILLS:
            raise unknown_name("way to fill a short clip", self.fill, FILLS)

    def __call__(self, content: Content, random: Random | None) -> np.ndarray:
        assert isinstance(content, bytes)
        place, speed = self._draw(random)
        waveform, rate = _decode(content, self.seconds * speed, place)
        return self._fit(waveform, rate * speed, random)

    def transform(self, waveform: np.ndarray, rate: int, random: Random | None) -> np.ndarray:
        """The same for a waveform that is already decoded: [frames] or [frames, channels]."""
        place, speed = self._draw(random)
        window = _window(len(waveform), rate, self.seconds * speed, place)
        return self._fit(waveform[window], rate * speed, random)

    def _draw(self, random: Random | None) -> tuple[float, float]:
        """The crop's place, and the speed."""
        return (random.random(), random.uniform(*self.augmentation.speed)) if random else (0.5, 1)

    def _fit(self, waveform: np.ndarray, rate: float, random: Random | None) -> np.ndarray:
        import soxr

        waveform = np.asarray(waveform, np.float32)
        mono = waveform.mean(axis=1) if waveform.ndim == 2 else waveform
        length = round(self.rate * self.seconds)
        mono = _checked(mono if rate == self.rate else soxr.resample(mono, rate, self.rate))
        return self._filled(self.augmentation.masked(mono[:length], random), length)

    def _filled(self, mono: np.ndarray, length: int) -> np.ndarray:
        if self.fill != "pad":
            repeats = length // len(mono)
            mono = np.tile(mono, repeats + (self.fill == "repeat"))[:length]
        return np.pad(mono, (0, length - len(mono)))


def as_waveform(given: Any) -> np.ndarray:
    """Floats of [frames] or [frames, channels]. Integers count from their type's full scale."""
    array = np.asarray(given)
    if array.ndim == 2 and array.shape[0] < array.shape[1]:
        array = array.T
    if array.ndim not in (1, 2) or array.shape[1:] > (_MOST_CHANNELS,) or not array.size:
        raise BadSample(
            f"its shape is {np.shape(given)}. Give one clip as [frames] or [frames, channels], "
            "and several as a list of arrays."
        )
    if array.dtype in (np.int16, np.int32):
        return array / -float(np.iinfo(array.dtype).min)
    if array.dtype.kind != "f":
        raise BadSample(f"its type is {array.dtype}. Give floats, int16 or int32.")
    return array


def _waveform_and_rate(decoded: Any) -> tuple[np.ndarray, int]:
    if not (isinstance(decoded, tuple | list) and len(decoded) == 2 and np.ndim(decoded[1]) == 0):
        raise BadSample("it is not a waveform and its sample rate. Give both, as a pair.")
    if not decoded[1] >= 1:
        raise BadSample(f"its sample rate is {decoded[1]}. Give it in hertz.")
    return as_waveform(decoded[0]), decoded[1]


def _sizes(waveform: np.ndarray, rate: int) -> dict[str, float]:
    frames, channels = _checked(waveform).reshape(len(waveform), -1).shape
    return {"seconds": round(frames / int(rate), 2), "sample_rate": int(rate), "channels": channels}


def _draw_waveform(waveform: np.ndarray, side: int) -> Image.Image:
    peaks = np.array([np.abs(part).max() for part in np.array_split(waveform, side)])
    heights = np.abs(np.linspace(-1, 1, side))[:, None] * max(peaks.max(), 1e-9)
    return Image.fromarray(np.where(heights <= peaks, 0, 255).astype(np.uint8))


def _checked(waveform: np.ndarray) -> np.ndarray:
    if not len(waveform):
        raise BadSample("the audio has no length. Record it again, or remove the sample.")
    if not np.isfinite(waveform).all():
        raise BadSample("the audio holds values that are not finite. Export it again.")
    return waveform


def _window(frames: int, rate: int, seconds: float, place: float) -> slice:
    """The frames that are used; `place` in [0, 1) moves them from the start to the end."""
    length = min(frames, math.ceil(rate * seconds))
    start = int(place * (frames - length + 1))
    return slice(start, start + length)


def _decode(content: bytes, seconds: float, place: float) -> tuple[np.ndarray, int]:
    """The window as [frames, channels], and its rate."""
    import soundfile

    if aac.needs_pyav(content):
        return _decode_with_pyav(content, seconds, place)
    with decoding("audio", content), soundfile.SoundFile(io.BytesIO(content)) as file:
        if file.format in _SEEKABLE and file.frames < MAX_VALUES:
            window = _window(file.frames, file.samplerate, seconds, place)
            _check_length((window.stop - window.start) * file.channels)
            file.seek(window.start)
            return file.read(window.stop - window.start, "float32", always_2d=True), file.samplerate
        # The length in the header of an MP3, or of a stream that was cut, is a guess.
        chunks = [np.empty((0, file.channels), np.float32)]
        while len(chunk := file.read(_CHUNK_FRAMES, "float32", always_2d=True)):
            _check_length(len(chunks) * _CHUNK_FRAMES * file.channels)
            chunks.append(chunk)
        waveform = np.concatenate(chunks)
        return waveform[_window(len(waveform), file.samplerate, seconds, place)], file.samplerate


def _decode_with_pyav(content: bytes, seconds: float, place: float) -> tuple[np.ndarray, int]:
    chunks, values, rate = [], 0, 1
    with decoding("audio", content):
        for chunk, chunk_rate in aac.decode_chunks(content):
            values, rate = values + chunk.size, chunk_rate
            _check_length(values)
            chunks.append(chunk)
        waveform = np.concatenate(chunks) if chunks else np.empty((0, 1), np.float32)
    return waveform[_window(len(waveform), rate, seconds, place)], rate


def _check_length(values: int) -> None:
    if values > MAX_VALUES:
        raise BadSample(f"the audio has over {MAX_VALUES:,} values. Split it into clips.")
