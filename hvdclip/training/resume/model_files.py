"""Recognises the files of `--model` and `--pretrained` after they have been moved."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

from hvdclip.runs.layout import checkpoint_folders

_SUFFIXES = (".json", ".safetensors", ".bin", ".pt", ".pth", ".model")
_MOST_FILES = 200
_BLOCKS, _BLOCK_BYTES = 32, 1 << 15


def fingerprint(spec: str | None) -> str | None:
    """None unless it names a file or a folder that is there."""
    names = re.sub(r"^(local-dir|hf|timm):", "", spec or "").split("+hf:")
    names = [x.removeprefix("local-dir:") for x in names]
    if not any(map(os.path.exists, names)):
        return None
    digest = hashlib.sha256()
    for name in names:
        digest.update(_sample(Path(name)) if os.path.exists(name) else os.fsencode(name))
    return digest.hexdigest()[:32]


def _sample(path: Path) -> bytes:
    """A digest of blocks from all over each file, since weights may be many gigabytes."""
    path, digest = [path, *checkpoint_folders(path)][-1], hashlib.sha256()
    files = [x for x in path.iterdir() if x.suffix in _SUFFIXES] if path.is_dir() else [path]
    for file in sorted(x for x in files if x.is_file() and os.access(x, os.R_OK))[:_MOST_FILES]:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                digest.update(os.pread(stream.fileno(), _BLOCK_BYTES, start))
    return digest.digest()
