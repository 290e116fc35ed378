"""What a file name says about its content."""

from __future__ import annotations

from hvdclip.data.sample import Modality

_SUFFIXES: dict[Modality, str] = {
    "image": "jpg jpeg jpe jfif png webp gif bmp tif tiff avif ppm pgm",
    "audio": "wav flac ogg oga opus mp3 aif aiff",
    "video": "mp4 m4v webm mkv mov avi",
}
MEDIA = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
NOUNS: dict[Modality, str] = {
    "image": "picture",
    "audio": "sound",
    "video": "video",
    "text": "text",
}


def split_suffix(name: str) -> tuple[str, str]:
    """The name up to its last dot, and the rest in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, suffix.lower()) if dot and "/" not in suffix else (name, "")


def modality_of(name: str) -> Modality | None:
    return MEDIA.get(split_suffix(name.partition("?")[0] if "://" in name else name)[1])


def is_litter(name: str) -> bool:
    """Whether a relative path is hidden, or is what a file manager leaves behind."""
    if "/." not in name and name[:1] != "." and "__MACOSX" not in name:
        return False
    parts = name.split("/")
    return any(x == "__MACOSX" or (x.startswith(".") and x not in (".", "..")) for x in parts)
