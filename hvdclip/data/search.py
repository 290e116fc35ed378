"""Data for search: queries, a corpus, and judgements of which documents answer which query."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hvdclip.data.dataset import Dataset


class Judgement(NamedTuple):
    line: int
    query: int | None
    """Its index among the queries, or None if they lack it."""
    document: int | None
    """Its index in the corpus, or None if that lacks it."""
    document_id: str
    grade: float
    """Above 0, the document is relevant."""


class SearchDataset(Dataset, ABC):
    """Its samples are the relevant pairs. Retrieval searches the whole corpus instead."""

    queries: Dataset
    corpus: Dataset
    """In both, a sample's `key` is its id and its `content` its text. None of them is bad."""

    @abstractmethod
    def judgements(self) -> Iterator[Judgement]:
        """First that of each sample, in their order, and then the others."""

    @abstractmethod
    def find_documents(self, keys: Iterable[str]) -> list[int | None]:
        """The index in the corpus of each id that is there."""
