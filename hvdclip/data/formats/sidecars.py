"""Captions and labels in the files that share an image's name, in a shard or in a folder."""

from __future__ import annotations

import io
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hvdclip.data.dataset import DatasetInfo
from hvdclip.data.formats.cells import as_captions, as_labels
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.names import SIDECARS, split_suffix
from hvdclip.data.modalities.registry import media_suffixes
from hvdclip.data.sample import BadSample, Content, Sample
from hvdclip.textfiles import NotText, decode_text, encoding_warning

MAX_SIDECAR_BYTES = 16 << 20
_CAPTION_KEYS = ("caption", "captions", "text", "texts", "title")
_LABEL_KEYS = ("tag", "label", "labels")
_TRANSLATION = re.compile(r"[a-z]{2,3}(_[A-Z]{2})?(@\w+)?\.utf8=")
FLAGS = frozenset(["caption", "label", "encoding"])

log = logging.getLogger(__name__)
_warned_of_encoding: set[str] = set()


def split_member(name: str) -> tuple[str, str]:
    """The sample's key and the member's suffix. `a.txt` and `a.jpg.txt` both go with `a.jpg`."""
    key, suffix = split_suffix(name)
    if suffix in SIDECARS and "." in key:
        stem, inner = split_suffix(key)
        if inner in media_suffixes():
            return stem, suffix
    return key, suffix


class Notes(NamedTuple):
    texts: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    several_labels: bool = False


@dataclass(frozen=True, kw_only=True)
class Sidecars:
    """A dataset's conventions. The repr enters the fingerprint of shards, so it cannot change."""

    caption_key: str | None = None
    label_key: str | None = None
    caption_per_line: bool = False
    multi_hot: bool = False
    """Whether a `.npy` holds labels. Elsewhere it is some embedding, and is passed over."""
    encoding: str | None = field(default=None, repr=False)

    def needed(self, suffixes: Collection[str]) -> list[str]:
        """Those worth reading. A `.json` beside a `.txt` or a `.cls` is metadata unless named."""
        named = self.caption_key or self.label_key
        skip_json = not named and ("txt" in suffixes or "cls" in suffixes)
        skipped = {"json": skip_json, "npy": not self.multi_hot}
        return [x for x in SIDECARS if x in suffixes and not skipped.get(x)]

    def parse(self, contents: Mapping[str, bytes]) -> Notes:
        texts, labels, several = (
            self._from_json(contents["json"]) if "json" in contents else Notes()
        )
        if "txt" in contents and not texts:
            text = _without_translations(self._decode(contents["txt"], "txt"))
            texts = as_captions(text.split("\n") if self.caption_per_line else [text])
        if "cls" in contents:
            labels, several = as_labels(self._decode(contents["cls"], "cls"))
        elif "npy" in contents:
            labels, several = _from_multi_hot(contents["npy"]), True
        return Notes(texts, labels, several)

    def tally(
        self, stats: DatasetStats, suffixes: Collection[str], read: Callable[[str], bytes]
    ) -> None:
        """Count one sample's captions and labels, without opening its `.txt`."""
        try:
            notes = self.parse({x: read(x) for x in self.needed(suffixes) if x != "txt"})
            if "json" in suffixes and (self.caption_key or self.label_key):
                fields = json.loads(self._decode(read("json"), "json"))
                for key in {self.caption_key, self.label_key}:
                    stats.counts[f"key {key}"] += isinstance(fields, dict) and key in fields
        except BadSample:
            notes = Notes()
        stats.counts["texts"] += "txt" in suffixes or bool(notes.texts)
        if notes.labels or notes.several_labels:
            stats.add_labels(notes.labels, notes.several_labels)

    def unused_keys(self, stats: DatasetStats, path: str) -> list[str]:
        """Warnings for the keys that the user has named, and that no sample has."""
        named = {"caption": self.caption_key, "label": self.label_key}
        return [
            f"--columns {role}={key} does not apply to {path}, where no .json has that key."
            for role, key in named.items()
            if key and not stats.counts[f"key {key}"]
        ]

    def _decode(self, raw: bytes, suffix: str) -> str:
        try:
            text = decode_text(raw, self.encoding, f"its .{suffix}")
        except NotText as error:
            raise BadSample(str(error)) from None
        is_guess = not self.encoding and suffix not in _warned_of_encoding
        if is_guess and (warning := encoding_warning(raw, f"a sample's .{suffix}")):
            _warned_of_encoding.add(suffix)
            log.warning("%s", warning)
        return text

    def _from_json(self, raw: bytes) -> Notes:
        try:
            fields = json.loads(self._decode(raw, "json"))
        except (ValueError, RecursionError) as error:
            raise BadSample(f"its .json is not valid JSON ({error}). Write it again.") from None
        if not isinstance(fields, dict):
            return Notes(as_captions(fields))
        caption = _first(fields, self.caption_key, _CAPTION_KEYS)
        label = _first(fields, self.label_key, _LABEL_KEYS)
        return Notes(as_captions(caption), *as_labels(label))


def _without_translations(text: str) -> str:
    """Tux Paint's stamps follow a caption with lines such as `fr.utf8=Un chat.`."""
    first, *others = text.split("\n")
    translated = [bool(_TRANSLATION.match(line)) for line in others if line.strip()]
    return first if translated[:1] == [True] and 2 * sum(translated) > len(translated) else text


def _first(fields: dict[str, Any], named: str | None, usual: tuple[str, ...]) -> Any:
    keys = [named] if named in fields else usual
    return next((fields[key] for key in keys if key and fields.get(key) is not None), None)


def _from_multi_hot(raw: bytes) -> tuple[str, ...]:
    import numpy as np

    try:
        return tuple(map(str, np.flatnonzero(np.load(io.BytesIO(raw), allow_pickle=False) > 0)))
    except (ValueError, EOFError, TypeError, OSError, MemoryError) as error:
        raise BadSample(f"its .npy is not an array of 0 and 1 ({error}). Write it again.") from None


def check_sidecar_size(size: int) -> None:
    if size > MAX_SIDECAR_BYTES:
        raise BadSample(f"its caption or label file is over {MAX_SIDECAR_BYTES >> 20} MB. Cut it.")


def has_texts(stats: DatasetStats, samples: int, labelled: bool) -> bool:
    """A few stray notes do not turn a labelled dataset into one that lacks most captions."""
    return stats.counts["texts"] > (samples // 2 if labelled else 0)


def assemble(
    key: str, content: Content, notes: Notes, info: DatasetInfo, numbers: Mapping[str, int]
) -> Sample:
    """A sample needs whatever its dataset as a whole has: a caption, a label, or both."""
    if info.has_texts and not notes.texts:
        raise BadSample("the caption is empty or missing. Write one, or remove the sample.")
    labels = tuple(numbers[x] for x in notes.labels if x in numbers and info.classes)
    if info.classes and not info.multi_label and not labels:
        raise BadSample("the label is empty or missing. Give it one, or remove the sample.")
    return Sample(key, content, notes.texts if info.has_texts else (), labels=labels)
