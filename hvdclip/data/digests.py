"""Numbers by which workers tell that two samples have the same file or text."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from random import Random

from hvdclip.data.sample import Content


def content_digest(content: Content) -> int:
    """A signed 64-bit hash, the same in every process."""
    digest = hashlib.blake2b(digest_size=8)
    for part in content if isinstance(content, tuple) else [content]:
        digest.update(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
    return int.from_bytes(digest.digest(), "little", signed=True)


@dataclass(frozen=True)
class ContentDigest:
    """A `Transform`. It goes by the bytes, since names repeat across shards and datasets."""

    def __call__(self, content: Content, random: Random | None) -> int:
        return content_digest(content)
