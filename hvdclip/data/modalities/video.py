"""Videos, as frames sampled from a file or from a folder of frames."""

from __future__ import annotations

import contextlib
import importlib.util
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from PIL import Image

from hvdclip.config.data import ReadConfig
from hvdclip.data.batch import Transform
from hvdclip.data.modalities.base import Draw, Modality
from hvdclip.data.modalities.image import ImageTransform, as_image, check_pixels, decode_image
from hvdclip.data.sample import BadSample, Content, decoding
from hvdclip.errors import UserError

# FFmpeg knows more, but playlists and the like would make it open other files and addresses.
_CONTAINERS = "mov,mp4,matroska,webm,avi,gif"

Wanted = Iterator[tuple[int, Image.Image]]


class VideoModality(Modality):
    name = noun = "video"
    suffixes = ("mp4", "m4v", "webm", "mkv", "mov", "avi")
    columns = ("video",)
    read_as = frame_modality = "image"
    is_photographic = True

    def recognises(self, content: bytes) -> bool:
        is_mp4 = content[4:8] == b"ftyp" and content[8:11] != b"avi"  # AVIF is an image.
        return is_mp4 or content.startswith(b"\x1a\x45\xdf\xa3")

    def measure(self, content: Content) -> dict[str, float]:
        assert not isinstance(content, str)
        with _frames_of(content) as reader:
            return _sizes(reader)

    def measure_decoded(self, decoded: Any) -> dict[str, float]:
        return _sizes(_FrameList(decoded, as_image))

    def apply(self, transform: VideoTransform, decoded: Any, random: Random | None) -> np.ndarray:
        """`decoded` is a sequence of frames, each of which `as_image` takes."""
        return transform.sample(_FrameList(decoded, as_image), random)

    def adapt(self, transform: Transform, config: ReadConfig) -> Transform:
        assert isinstance(transform, ImageTransform)
        return VideoTransform(transform, config.frames, config.views)

    def preview(self, image: Transform) -> tuple[Transform, Draw]:
        return self.adapt(image, ReadConfig(frames=4)), _draw_four_frames


@dataclass(frozen=True)
class VideoTransform:
    """Gives uint8 [views, frames, h, w, 3].

    The video is cut into `frames` equal segments, and a view takes one frame from each: at random
    in training, and otherwise at its own fixed place in the segment. The frames of one view get
    the same crop and colours.
    """

    frame: ImageTransform
    frames: int = 8
    views: int = 1

    def __call__(self, content: Content, random: Random | None) -> np.ndarray:
        assert not isinstance(content, str)
        with _frames_of(content) as reader:
            return self.sample(reader, random)

    def sample(self, reader: _FrameList | _VideoFile, random: Random | None) -> np.ndarray:
        clips = np.empty((self.views, self.frames, *self.frame.size, 3), np.uint8)
        picks = self._pick(reader.count, random)
        seeds = [random.random() if random else None for _ in range(self.views)]
        for number, image in reader.read(np.unique(picks).tolist()):
            for view, seed in enumerate(seeds):
                if (places := picks[view] == number).any():
                    same = None if seed is None else Random(repr(seed))
                    clips[view, places] = self.frame.transform(image, same)
        return clips

    def _pick(self, count: int, random: Random | None) -> np.ndarray:
        places = [
            [
                segment + (random.random() if random else (view + 0.5) / self.views)
                for segment in range(self.frames)
            ]
            for view in range(self.views)
        ]
        return np.minimum((np.array(places) * count / self.frames).astype(np.int64), count - 1)


def _sizes(reader: _FrameList | _VideoFile) -> dict[str, float]:
    """Decodes the first, middle and last frames."""
    numbers = sorted({0, reader.count // 2, reader.count - 1})
    width, height = max(image.size for _, image in reader.read(numbers))
    return {"frames": reader.count, "width": width, "height": height}


def _draw_four_frames(clips: np.ndarray, side: int) -> Image.Image:
    rows = [np.hstack(pair) for pair in clips.reshape(2, 2, side, side, 3)]
    return Image.fromarray(np.vstack(rows)).resize((side, side))


def _count(frames: Sequence[object]) -> int:
    if not len(frames):
        raise BadSample("the video has no frames. Fetch it again, or remove the sample.")
    return len(frames)


class _FrameList:
    def __init__(self, frames: Sequence[Any], decode: Callable[[Any], Image.Image]) -> None:
        self._frames, self._decode, self.count = frames, decode, _count(frames)

    def read(self, numbers: Sequence[int]) -> Wanted:
        return ((number, self._decode(self._frames[number])) for number in numbers)


class _VideoFile:
    """Counts frames without decoding, then decodes only from the key frame before each one used."""

    def __init__(self, container: Any, scaler: Any) -> None:
        if not container.streams.video:
            raise BadSample("the file holds no video track. Remove the sample.")
        self._container, self._stream = container, container.streams.video[0]
        self._stream.thread_count, self._scaler = 1, scaler
        check_pixels(self._stream.width, self._stream.height)
        self._packets = [x for x in container.demux(self._stream) if x.size]
        if any(x.is_corrupt for x in self._packets) or len(self._packets) < self._declared():
            raise BadSample("the video is cut short. Fetch it again, or remove the sample.")
        shown = [n for n, x in enumerate(self._packets) if not x.is_discard]
        self.count = _count(shown)
        # AVI does not say when a frame is shown, so its frames can only be counted off.
        timed = "avi" not in container.format.name and all(x.pts is not None for x in self._packets)
        self._shown = sorted(shown, key=lambda n: self._packets[n].pts) if timed else None

    def _declared(self) -> int:
        """An edit list may hide some of an MP4's frames, so only a large gap proves a cut."""
        return int(self._stream.frames * 0.6) if "mp4" in self._container.format.name else 0

    def read(self, numbers: Sequence[int]) -> Wanted:
        pending = set(numbers)
        frames = self._skim(self._shown, numbers, pending) if self._shown else self._play()
        for number, frame in frames:
            if number in pending:
                pending.remove(number)
                yield number, _upright(frame, self._scaler)
                if not pending:
                    return
        raise BadSample(f"frame {min(pending)} of the video cannot be decoded. Encode it again.")

    def _play(self) -> Iterator[tuple[int, Any]]:
        decode = self._stream.codec_context.decode
        return enumerate(frame for packet in [*self._packets, None] for frame in decode(packet))

    def _skim(
        self, shown: list[int], numbers: Sequence[int], pending: set[int]
    ) -> Iterator[tuple[int, Any]]:
        codec, packets, position = self._stream.codec_context, self._packets, 0
        by_time = {packets[shown[number]].pts: number for number in numbers}
        for number in numbers:
            time = packets[shown[number]].pts
            for start in range(shown[number], position, -1):
                if packets[start].is_keyframe and packets[start].pts <= time:
                    codec.flush_buffers()
                    position = start
                    break
            while number in pending and position <= len(packets):
                for frame in codec.decode(packets[position] if position < len(packets) else None):
                    yield by_time.get(frame.pts, -1), frame
                position += 1


def _upright(frame: Any, scaler: Any) -> Image.Image:
    """Phones store a portrait video on its side."""
    check_pixels(frame.width, frame.height)
    image = Image.fromarray(scaler.reformat(frame, format="rgb24").to_ndarray())
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


@contextlib.contextmanager
def _frames_of(content: bytes | tuple[bytes, ...]) -> Iterator[_FrameList | _VideoFile]:
    if isinstance(content, tuple):
        yield _FrameList(content, decode_image)
        return
    if importlib.util.find_spec("av") is None:
        raise UserError("video files need PyAV. Run: pip install 'hvdclip[video]'")
    import av
    from av.video.reformatter import VideoReformatter

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    with (
        decoding("video", content),
        av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore") as container,
    ):
        # PyAV's own scaler outlives the file, and in a fork would wait for threads that are gone.
        yield _VideoFile(container, VideoReformatter())
