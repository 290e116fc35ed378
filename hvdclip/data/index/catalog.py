"""The indexes of a list of files, as one list of records. They are built once, then reused."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from hvdclip.cgroups import usable_cores
from hvdclip.data.index.cache import (
    Index,
    IndexWriter,
    clear_unfinished_indexes,
    digest_of,
    index_path,
    index_writer,
    load_index,
    lock,
)
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.retries import Changed, readable, retry
from hvdclip.data.io.storage import OPEN_FILES, File, Storage
from hvdclip.data.modalities.registry import WithModalities, users_suffixes
from hvdclip.errors import UserError
from hvdclip.outages import Result

_PARALLEL_BYTES = 64 << 20  # Less than this is indexed sooner than processes start.
_MAX_PROCESSES = 16
_PROGRESS_SECONDS = 5
_LOCK_SECONDS = 30
# Raised whenever a scanner makes other records of the same file, so that none is reused.
_SCANNERS_REVISION = 2

log = logging.getLogger(__name__)


class Scanner(Protocol):
    """Writes a record for each sample of a file. A frozen dataclass, whose repr keys the index."""

    @property
    def storage(self) -> Storage: ...

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats: ...


class Catalog:
    """Holds a few numbers for each file, and nothing for each sample."""

    def __init__(self, files: Sequence[File], scanner: Scanner) -> None:
        self.files = list(files)
        self._copies: set[File] = set()
        """Sizes and times under which a file is known to have the content that was indexed."""
        self._indexer = _Indexer(scanner)
        summary = self._summary()
        self._digests: list[str] = summary["digests"]
        self.starts = [0, *itertools.accumulate(summary["counts"])]
        self.stats = DatasetStats.load(summary["facts"])
        self.fingerprint: str = summary["fingerprint"]

    def __len__(self) -> int:
        return self.starts[-1]

    def part_of(self, index: int) -> int:
        """The number of the file that holds this sample."""
        if not 0 <= index < len(self):
            raise IndexError(f"sample {index} of {len(self)}")
        return bisect.bisect_right(self.starts, index) - 1

    def read(self, index: int) -> tuple[File, Any, bytes]:
        """The sample's file, its record, and the record's attachment."""
        part = self.part_of(index)

        def read_record(file: File) -> tuple[Any, bytes]:
            opened = _open_part(self._indexer, file, self._digests[part])
            try:
                return opened.read(index - self.starts[part])
            except OSError:
                _open_part.cache_clear()
                raise

        return self.files[part], *self._use_file(part, read_record)

    def read_range(self, index: int, offset: int, size: int) -> bytes:
        """Bytes of the file that holds this sample, as they were when it was indexed."""
        part, storage = self.part_of(index), self._indexer.scanner.storage

        def read_and_check(file: File) -> bytes:
            data = storage.read_range(file, offset, size)
            if (now := storage.stat(file.path)) != file and now not in self._copies:
                raise Changed
            return data

        return self._use_file(part, read_and_check)

    def _use_file(self, part: int, action: Callable[[File], Result]) -> Result:
        """Waits while the file is away or has other content. A new time alone does no harm."""

        def attempt() -> Result:
            file = self.files[part]
            try:
                return action(file)
            except Changed:
                now = self._indexer.scanner.storage.stat_again(file)
            _open_part(self._indexer, now, self._digests[part])
            self._copies |= {file, now}
            self.files[part] = now
            return action(now)

        return retry(self.files[part].path, attempt, was_there=True)

    def _summary(self) -> dict[str, Any]:
        """One small file for the whole list, so that a warm start opens no other index."""
        path = self._indexer.path("list", self.files[0].path, self.files[-1].path, len(self.files))
        stamp = digest_of(self.files)
        if index := load_index(path, stamp):
            return index.summary
        clear_unfinished_indexes()
        stats, counts, digests = DatasetStats(), [], []
        for part in _index_all(self._indexer, self.files):
            stats.merge(DatasetStats.load(part["facts"]))
            counts.append(part["count"])
            digests.append(part["digest"])
        fingerprint = digest_of([x for x, count in zip(digests, counts, strict=True) if count])
        summary = {
            "counts": counts,
            "digests": digests,
            "facts": stats.dump(),
            "fingerprint": fingerprint,
        }
        with index_writer(path) as writer:
            writer.finish(stamp=stamp, **summary)
        return summary


class _Indexer:
    def __init__(self, scanner: Scanner) -> None:
        self.scanner, self._suffixes = scanner, users_suffixes()

    def path(self, *identity: Any) -> Path:
        return index_path(_SCANNERS_REVISION, repr(self.scanner), *self._suffixes, *identity)

    def load(self, file: File) -> Index | None:
        return load_index(self.path(file.path), digest_of(file))

    def build(self, file: File, wait: bool) -> Index | None:
        """None if another process is at it, unless asked to `wait` for that one."""
        if index := self.load(file):
            return index
        path = self.path(file.path)
        # The lock only saves work, so a holder that seems frozen is not waited for.
        with lock(path, _LOCK_SECONDS + file.size / 5e6 if wait else 0) as held:
            if not held and not wait:
                return None
            if index := self.load(file):
                return index
            with index_writer(path) as writer:
                with readable(file.path):
                    stats = self.scanner(file, writer)
                    # Servers that share one address may each give another stamp.
                    storage = self.scanner.storage
                    if not (storage.remote or file.is_folder) and storage.stat(file.path) != file:
                        raise Changed
                writer.finish(stamp=digest_of(file), facts=stats.dump())
            return Index(path)

    def __call__(self, file: File, wait: bool) -> dict[str, Any] | None:
        index = self.build(file, wait)
        return index.summary if index else None


@functools.lru_cache(maxsize=OPEN_FILES)
def _open_part(indexer: _Indexer, file: File, digest: str) -> Index:
    try:
        index = indexer.build(file, wait=True)  # The cache may have been emptied since the start.
    except UserError as error:
        raise Changed(str(error).rstrip(".")) from None
    if index is None or index.summary["digest"] != digest:
        raise Changed
    index.summary = {}  # Thousands stay open, and each may count thousands of labels.
    return index


def _index_all(indexer: _Indexer, files: Sequence[File]) -> list[dict[str, Any]]:
    """Each file's summary. Jobs that start together share the work: none waits until the end."""
    summaries = {file: index.summary for file in files if (index := indexer.load(file))}
    missing = [file for file in dict.fromkeys(files) if file not in summaries]
    size = sum(file.size for file in missing)
    if size >= _PARALLEL_BYTES:
        log.info("indexing %d file(s), %.1f GB; this is done once", len(missing), size / 1e9)
    processes = min(len(missing), usable_cores(), _MAX_PROCESSES)
    reported = time.monotonic()
    with _pool(indexer, processes if size >= _PARALLEL_BYTES else 1) as run:
        for wait in (False, True):
            for file, summary in zip(missing, run(missing, wait), strict=True):
                if summary:
                    summaries[file] = summary
                if time.monotonic() > reported + _PROGRESS_SECONDS:
                    log.info("indexed %d of %d files", len(summaries), len(files))
                    reported = time.monotonic()
            missing = [file for file in missing if file not in summaries]
    return [summaries[file] for file in files]


@contextlib.contextmanager
def _pool(
    indexer: _Indexer, processes: int
) -> Iterator[Callable[[list[File], bool], Iterator[Any]]]:
    if processes <= 1:
        yield lambda files, wait: (indexer(file, wait) for file in files)
        return
    from hvdclip.data.io.processes import Child

    idle: SimpleQueue[Child] = SimpleQueue()

    def run_one(file: File, wait: bool) -> Any:
        child = idle.get()
        try:
            return child(file, wait)
        finally:
            idle.put(child)

    with ThreadPoolExecutor(processes) as threads, contextlib.ExitStack() as children:
        for _ in range(processes):
            idle.put(children.enter_context(contextlib.closing(Child(WithModalities(indexer)))))
        yield lambda files, wait: threads.map(run_one, files, itertools.repeat(wait))
