"""Settings of the commands that read run folders and results."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import REQUIRED, flag


@dataclass(frozen=True, kw_only=True)
class StatusConfig:
    run: str = flag(
        REQUIRED, "The run folder to describe, or a folder of runs.", positional=True, place="path"
    )
    json: bool = flag(False, "Print the status as JSON.")
    watch: bool = flag(False, "Keep showing the status until the job ends, or until Ctrl-C.")
    interval: float = flag(
        2.0, "Seconds between two readings of --watch.", minimum=0.05, maximum=86400
    )


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    runs: tuple[str, ...] = flag(
        REQUIRED,
        "One or more run folders, or result files of eval and probe.",
        positional=True,
        place="path",
    )
    output: str | None = flag(
        None,
        "The HTML file to write, or a .csv file for the table of the result files.",
        unset="report.html in the first run folder, or NAME.html beside the first NAME.json",
    )
