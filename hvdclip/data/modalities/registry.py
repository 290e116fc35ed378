"""What a file name says about its content."""

from __future__ import annotations

from hvdclip.data.io.names import split_suffix
from hvdclip.data.sample import Modality

_SUFFIXES: dict[Modality, str] = {
    "image": "jpg jpeg jpe jfif png webp gif bmp tif tiff avif ppm pgm",
    "audio": "wav flac ogg oga opus mp3 aif aiff",
    "video": "mp4 m4v webm mkv mov avi",
}
MEDIA = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
NOUNS: dict[Modality, str] = {
    "image": "image",
    "audio": "audio clip",
    "video": "video",
    "text": "text",
}


def modality_of(name: str) -> Modality | None:
    return MEDIA.get(split_suffix(name.partition("?")[0] if "://" in name else name)[1])
