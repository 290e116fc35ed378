"""Counts each data set's files, so that whoever opens it later notices those that are away."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hvdclip.atomic import write_text
from hvdclip.cache import cache_folder
from hvdclip.data.dataset import Dataset
from hvdclip.data.io.retries import NoSuchData
from hvdclip.elastic import environment
from hvdclip.elastic.position import position
from hvdclip.errors import DataUnavailable
from hvdclip.outages import wait_out

log = logging.getLogger(__name__)

TRAINING = "train"
_FLAG = "pass --allow-missing-files"


class FileCounts:
    def __init__(self, before: Mapping[str, dict[str, Any]], *, allow_missing: bool | None) -> None:
        """`before` holds earlier `counts`. `allow_missing` is None where no flag sets it."""
        self._before, self._allow_missing = before, allow_missing
        self.counts: dict[str, dict[str, Any]] = {}

    def open(self, name: str, spec: str, open_dataset: Callable[[], Dataset]) -> Dataset:
        """Waits for what the run has seen before, as it would have if it had not been stopped."""

        def attempt() -> Dataset:
            dataset = open_dataset()
            self.counts[name] = {
                "data": spec,
                "samples": len(dataset),
                "listed": dataset.info.listed_files,
                "missing": len(dataset.info.missing_files),
            }
            self._compare(name)
            return dataset

        if self._before.get(name, {}).get("data") != spec:
            return attempt()
        try:
            return wait_out(attempt, lambda error: isinstance(error, NoSuchData))
        except NoSuchData as error:
            raise DataUnavailable(f"the job cannot go on without its data: {error}") from None

    def _compare(self, name: str) -> None:
        now = self.counts[name]
        before = now | self._before.get(name, {})
        unlisted = max(0, before["listed"] - now["listed"]) * (before["data"] == now["data"])
        missing = max(0, now["missing"] - before["missing"]) * (before["samples"] == now["samples"])
        news = f"{unlisted + missing:,} file(s) of {now['data']} have gone since it was last opened"
        if unlisted and name == TRAINING:  # The order of all samples depends on their number.
            raise NoSuchData(
                f"{news}. Bring them back, or start a new run with another --name, or {_FLAG} "
                "with --amend to go on with what is left."
            )
        if (unlisted or missing) and not self._allow_missing:
            way = "give the command again" if self._allow_missing is None else _FLAG
            raise NoSuchData(f"{news}. Bring them back, or {way} to go on without them.")
        if unlisted or missing:
            log.warning("%s, and are left out from now on", news)


@contextlib.contextmanager
def file_counts_of_the_job() -> Iterator[FileCounts]:
    """For a command that has no run folder. Under `hvdclip launch`, the first worker that opens
    the data in this block leaves its counts in the cache, for those that replace it."""
    job = os.environ.get(environment.JOB)
    path = cache_folder("logs") / f"{job}.{position.call}.files.json" if job else None
    file_counts = FileCounts(
        json.loads(path.read_bytes()) if path and path.exists() else {}, allow_missing=None
    )
    yield file_counts
    if path and not path.exists():
        write_text(path, json.dumps(file_counts.counts))
