"""The versions of the libraries that decode, tokenise and compute."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Mapping

_NAMES = """hvdclip torch torchvision horovod open_clip_torch timm transformers tokenizers ftfy
    numpy pillow soundfile soxr av"""


def library_versions() -> dict[str, str]:
    versions = {}
    for name in _NAMES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if "horovod" in versions:  # The rest names the machine that it was built for.
        versions["horovod"] = versions["horovod"].partition("+")[0]
    return versions


def describe_differences(first: Mapping[str, str], second: Mapping[str, str]) -> str:
    """Empty if there are none."""
    differing = (name for name in first if second.get(name, first[name]) != first[name])
    return ", ".join(f"{name} {first[name]} and {second[name]}" for name in differing)
