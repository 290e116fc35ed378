"""Puts the page together. The template escapes everything, and the page may run no script."""

from __future__ import annotations

import base64
import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from hvdclip.report import charts, plots
from hvdclip.report.history import History, read_history
from hvdclip.report.thumbnails import Thumbnails
from hvdclip.runs.amendments import describe_changes

if TYPE_CHECKING:
    from hvdclip.evaluation.comparison import Table

_COLUMNS = 8


def render(runs: Sequence[Path], files: Sequence[Path], tables: Sequence[Table]) -> str:
    """`tables` are those of the result `files`."""
    unique = len({run.resolve().name for run in runs}) == len(runs)
    histories = [read_history(run, run.resolve().name if unique else str(run)) for run in runs]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"embedded": _embedded, "number": _number, "duration": _duration}
    return environment.get_template("page.html").render(
        histories=histories,
        title=", ".join([*(x.label for x in histories), *(x.name for x in files)]),
        tables=tables,
        plots_of=plots.of_table,
        run_plots=plots.of_runs(histories),
        timeline=histories and charts.timeline(histories),
        colour_of=charts.colour_of,
        marker_of=charts.marker_of,
        describe_changes=describe_changes,
        latest=_latest_steps,
        thumbnails=Thumbnails,
        differences=_differing_settings(histories),
    )


def _latest_steps(by_step: dict[int, Any]) -> list[int]:
    """A few evenly spread steps, ending on the last."""
    steps = sorted(by_step)
    return steps[:: -(1 + (len(steps) - 1) // _COLUMNS)][::-1]


def _differing_settings(histories: Sequence[History]) -> list[str]:
    names = dict.fromkeys(name for history in histories for name in history.settings)
    differing = (x for x in names if len({str(h.settings.get(x)) for h in histories}) > 1)
    return [name for name in differing if name not in ("name", "logs")]


def _embedded(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
