"""Counts each data set's files, so that a later job of the run notices those that are away."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from hvdclip.data.retries import NoSuchData
from hvdclip.data.source import Source
from hvdclip.errors import DataUnavailable
from hvdclip.outages import wait_out

log = logging.getLogger(__name__)

TRAINING = "train"


class Census:
    def __init__(self, before: Mapping[str, dict[str, Any]], *, allow_missing: bool) -> None:
        """`before` holds the `counts` of the run's last job."""
        self._before, self._allow_missing = before, allow_missing
        self.counts: dict[str, dict[str, Any]] = {}

    def open(self, name: str, spec: str, open_source: Callable[[], Source]) -> Source:
        """Waits for what the run has seen before, as it would have if it had not been stopped."""

        def attempt() -> Source:
            source = open_source()
            self.counts[name] = {
                "data": spec,
                "samples": len(source),
                "listed": source.info.listed_files,
                "missing": len(source.info.missing_files),
            }
            self._compare(name)
            return source

        if self._before.get(name, {}).get("data") != spec:
            return attempt()
        try:
            return wait_out(attempt, lambda error: isinstance(error, NoSuchData))
        except NoSuchData as error:
            raise DataUnavailable(f"the run cannot go on without its data: {error}") from None

    def _compare(self, name: str) -> None:
        now = self.counts[name]
        before = now | self._before.get(name, {})
        unlisted = max(0, before["listed"] - now["listed"]) * (before["data"] == now["data"])
        missing = max(0, now["missing"] - before["missing"]) * (before["samples"] == now["samples"])
        news = f"{unlisted + missing:,} file(s) of {now['data']} have gone since the last job"
        if unlisted and name == TRAINING:  # The order of all samples depends on their number.
            raise NoSuchData(f"{news}. Bring them back, or start a new run with another --name.")
        if (unlisted or missing) and not self._allow_missing:
            raise NoSuchData(
                f"{news}. Bring them back, or pass --allow-missing-files to go on without them."
            )
        if unlisted or missing:
            log.warning("%s, and are left out from now on", news)
