"""Puts the page together. The template escapes everything, and the page may run no script."""

from __future__ import annotations

import base64
import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from hvdclip.errors import UserError
from hvdclip.report import charts
from hvdclip.report.history import History, read_history
from hvdclip.report.thumbnails import Thumbnails

_COLUMNS = 8


def write_report(runs: Sequence[Path], output: Path) -> None:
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
    page = environment.get_template("page.html").render(
        histories=histories,
        timeline=charts.timeline(histories),
        colour_of=charts.colour_of,
        latest=_latest_steps,
        thumbnails=Thumbnails,
        differences=_differing_settings(histories),
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(
            f"cannot write {output}: {error.strerror}. Choose another --output."
        ) from None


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
