"""Settings of the commands that read run folders."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import REQUIRED, flag


@dataclass(frozen=True, kw_only=True)
class StatusConfig:
    run: str = flag(REQUIRED, "The run folder to describe.", positional=True, place="path")
    json: bool = flag(False, "Print the status as JSON.")


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    runs: tuple[str, ...] = flag(
        REQUIRED, "One or more run folders to report on.", positional=True, place="path"
    )
    output: str | None = flag(
        None, "The HTML file to write.", unset="report.html in the first run folder"
    )
