"""Settings of the commands that read run folders."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import REQUIRED, flag


@dataclass(frozen=True, kw_only=True)
class StatusConfig:
    run: str = flag(REQUIRED, "The run's folder.", positional=True, place="path")
    json: bool = flag(False, "Print JSON.")


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    runs: tuple[str, ...] = flag(
        REQUIRED, "One or more run folders.", positional=True, place="path"
    )
    output: str | None = flag(None, "The page to write.", unset="report.html in the first run")
