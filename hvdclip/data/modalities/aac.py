"""Decodes the audio that libsndfile cannot, `.m4a` and `.aac`, with PyAV."""

from __future__ import annotations

import importlib.util
import io
from collections.abc import Iterator

import numpy as np

from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError

# FFmpeg knows more, but playlists and the like would make it open other files and addresses.
_OPTIONS = {"format_whitelist": "mov,mp4,aac,matroska,webm", "protocol_whitelist": "none"}


def is_aac(content: bytes) -> bool:
    """An MP4 that calls itself audio, or a bare AAC stream, which may follow an ID3 tag."""
    start = 0
    if content.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * (3 - at) for at, byte in enumerate(content[6:10]))
    return content[4:11] == b"ftypM4A" or content[start : start + 2] in (b"\xff\xf1", b"\xff\xf9")


def needs_pyav(content: bytes) -> bool:
    """Refuses to go on without it. Phones and downloaders also put audio in a video's container."""
    if not (is_aac(content) or content[4:8] == b"ftyp" or content.startswith(b"\x1a\x45\xdf\xa3")):
        return False
    if importlib.util.find_spec("av") is None:
        raise UserError(
            ".m4a and .aac files need PyAV. Run: pip install 'hvdclip[video]', or convert them "
            "to FLAC."
        )
    return True


def decode_chunks(content: bytes) -> Iterator[tuple[np.ndarray, int]]:
    """Float32 [frames, channels] in order, each with the sample rate."""
    import av

    with av.open(io.BytesIO(content), "r", options=_OPTIONS, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise BadSample("the file holds no audio track. Remove the sample.")
        stream = container.streams.audio[0]
        stream.codec_context.thread_count = 1
        as_floats = av.AudioResampler(format="fltp")
        for frame in container.decode(stream):
            for converted in as_floats.resample(frame):
                yield converted.to_ndarray().T, converted.sample_rate
