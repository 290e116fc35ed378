"""Reads a user's own dataset with keyed random draws, and tells a bad sample from an outage."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from hvdclip.data.batch import Key
from hvdclip.data.dataset import Dataset, DatasetInfo
from hvdclip.data.io.retries import is_lasting, retry
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.randomness import seed_generators
from hvdclip.data.sample import BadSample, Content, Sample
from hvdclip.errors import UserError, describe_error


class CustomDataset(Dataset):
    """It seeds the global generators, so a process reads it from one thread at a time."""

    def __init__(self, items: Any, name: str, modality: str) -> None:
        """`modality` is what the model's first tower reads."""
        self.items, self.name = items, name
        self._length = _checked_length(items, name)
        fingerprint = f"{self._length} items"
        self.info = DatasetInfo(
            layout=name, modality=modality, fingerprint=fingerprint, has_texts=True
        )
        self.key: Key = None, None
        self._last_good: tuple[int, Key] | None = None

    def __len__(self) -> int:
        return self._length

    def locate(self, index: int) -> tuple[str, str]:
        return self.name, f"item {index}"

    def item(self, index: int) -> Any:
        """Raises `BadSample`, or `DataUnavailable` once it has waited for storage in vain."""
        item = retry(f"{self.name}[{index}]", lambda: self._attempt(index))
        if item is None:
            raise BadSample("__getitem__ returned None.")
        self._last_good = index, self.key
        return item

    def read(self, index: int) -> Sample:
        """For a model that hvdclip builds, which decodes, resizes and tokenises by itself."""
        item = self.item(index)
        content, captions = item if isinstance(item, tuple | list) and len(item) == 2 else (0, 0)
        texts = tuple(captions) if isinstance(captions, tuple | list) else (captions,)
        if not all(isinstance(x, str) for x in texts):
            raise UserError(
                f"{self.name}[{index}] is not a pair of an input and its caption as text, which "
                "this model needs. To prepare the tensors yourself, give an nn.Module as the model."
            )
        if not (texts := tuple(x for x in texts if x.strip())):
            raise BadSample("its caption is empty.")
        return Sample(str(index), self._content(index, content), texts)

    def _get(self, index: int, key: Key) -> Any:
        seed_generators("item", *key, index)
        return self.items[index]

    def _attempt(self, index: int) -> Any:
        """A sample is bad only if it fails twice, while another that was good is still good."""
        for _ in range(2):
            try:
                return self._get(index, self.key)
            except MemoryError:
                raise
            except Exception as error:
                if _may_pass(error):
                    raise
                cause = describe_error(error)
            self._require_storage(cause)
        raise BadSample(f"__getitem__ raised {cause}.")

    def _require_storage(self, cause: str) -> None:
        if self._last_good is not None:
            try:
                self._get(*self._last_good)
            except Exception:
                raise OSError(f"{cause}, and a sample that was read before fails too") from None

    def _content(self, index: int, given: Any) -> Content:
        modality = find_modality(self.info.modality)
        if isinstance(given, str if modality.is_text else bytes):
            return given
        if isinstance(given, str | Path):
            return self._read_file(Path(given))
        if (content := modality.as_content(given)) is None:
            raise UserError(
                f"{self.name}[{index}] begins with a {type(given).__name__}, but the model reads "
                f"{self.info.modality}. Give a file's path or bytes, a PIL image, or a text."
            )
        return content

    def _read_file(self, path: Path) -> bytes:
        try:
            return retry(str(path), path.read_bytes)
        except FileNotFoundError:
            retry(str(path.parent), path.parent.stat, was_there=True)
            raise BadSample(f"{path} does not exist.") from None


def _may_pass(error: Exception) -> bool:
    """Decoders raise OSError too, but without a number."""
    from_the_system = isinstance(error, OSError) and error.errno and not is_lasting(error)
    return bool(from_the_system) or isinstance(error, ConnectionError | TimeoutError)


def _checked_length(items: Any, name: str) -> int:
    if isinstance(items, torch.utils.data.DataLoader):
        raise UserError("give the DataLoader's .dataset, since hvdclip orders and loads it itself.")
    if isinstance(items, type):
        raise UserError(f"{name} is a class. Give an instance of it, such as {items.__name__}().")
    is_indexed = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if not is_indexed or isinstance(items, torch.utils.data.IterableDataset):
        raise UserError(
            f"{name} cannot be indexed. A dataset needs __len__ and __getitem__, so that any "
            "worker can read any sample."
        )
    if not (length := len(items)):
        raise UserError(f"{name} is empty. Check what its __len__ returns.")
    return length
