"""The report's charts. Nothing that users wrote is drawn, so nothing of theirs is parsed."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from hvdclip.report.history import CURVES, History

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#555555", "#9a6324")
_FAULT, _SLOW = "#d62728", "#e69f00"
_MARKERS = {"●": "o", "■": "s", "▲": "^", "◆": "D"}


class Point(NamedTuple):
    x: float | None
    """None for a level across the whole chart."""
    y: float
    low: float | None = None
    high: float | None = None


def colour_of(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def marker_of(number: int) -> str:
    """It tells lines of one colour apart."""
    return list(_MARKERS)[number // len(_COLOURS) % len(_MARKERS)]


def timeline(histories: Sequence[History]) -> bytes:
    """An SVG of loss, gradient norm and workers on one axis, with faults and checkpoints."""
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    *curve_axes, workers = axes = figure.subplots(3, sharex=True, height_ratios=[3, 2, 1.3])
    for number, history in enumerate(histories):
        colour = colour_of(number)
        for name, panel in zip(CURVES, curve_axes, strict=True):
            spans = list(history.curves[name].values())
            steps = [x.step for x in spans]
            panel.plot(steps, [x.total / x.count for x in spans], color=colour, linewidth=1.2)
            lows, highs = [x.low for x in spans], [x.high for x in spans]
            panel.fill_between(steps, lows, highs, color=colour, alpha=0.2, linewidth=0)
        sizes = history.sizes
        workers.step([x for x, _ in sizes], [y for _, y in sizes], where="post", color=colour)
        for panel in axes:
            faults = [x["step"] for x in history.faults]
            ink = _FAULT if len(histories) == 1 else colour
            across = panel.get_xaxis_transform()
            panel.vlines(faults, 0, 1, transform=across, color=ink, linestyle=":", linewidth=1)
            amended = [x["step"] for x in history.status["amendments"]]
            panel.vlines(amended, 0, 1, transform=across, color=colour, linestyle="--", linewidth=1)
        for spell in history.slow:
            end = history.status["step"] if spell.end is None else spell.end
            workers.axvspan(spell.start, end, color=_SLOW, alpha=0.25, linewidth=0)
        saves = history.checkpoints
        workers.plot(saves, [0] * len(saves), "^", color=colour, clip_on=False, markersize=6)
    for panel, title in zip(axes, ("loss", "gradient norm", "workers"), strict=True):
        panel.set_ylabel(title)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.25)
    if any(x.high > 0 for history in histories for x in history.curves["grad_norm"].values()):
        curve_axes[1].set_yscale("log")
    workers.set(xlabel="step", ylim=(0, workers.get_ylim()[1] * 1.1))
    workers.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    keys = _timeline_keys(histories)
    curve_axes[0].legend(keys.values(), keys, frameon=False)
    return _as_svg(figure)


def _timeline_keys(histories: Sequence[History]) -> dict[str, Line2D]:
    fault = _FAULT if len(histories) == 1 else "grey"
    keys = {
        "a lost worker, or a resume": Line2D([], [], color=fault, linestyle=":"),
        "a checkpoint": Line2D([], [], color="grey", marker="^", linestyle=""),
    }
    if any(x.status["amendments"] for x in histories):
        keys["an amendment"] = Line2D([], [], color="grey", linestyle="--")
    if any(x.slow for x in histories):
        keys["a slow worker"] = Line2D([], [], color=_SLOW, alpha=0.25, linewidth=8)
    return keys


def scores(lines: dict[int, list[Point]], axis: str, ticks: dict[str, float] | None) -> bytes:
    """An SVG with the intervals as bands. A line's key picks its colour. With `ticks`, the axis
    is logarithmic."""
    figure = Figure(figsize=(5, 3.3), layout="constrained")
    panel = figure.subplots()
    for number, line in lines.items():
        colour, marker = colour_of(number), _MARKERS[marker_of(number)]
        for level in (point for point in line if point.x is None):
            panel.axhline(level.y, color=colour, linestyle="--", linewidth=1.2)
        points = sorted((point for point in line if point.x is not None), key=lambda p: p.x or 0)
        xs, ys = [point.x or 0 for point in points], [point.y for point in points]
        panel.plot(xs, ys, color=colour, marker=marker, markersize=4, linewidth=1.4)
        lows = [point.y if point.low is None else point.low for point in points]
        highs = [point.y if point.high is None else point.high for point in points]
        panel.fill_between(xs, lows, highs, color=colour, alpha=0.15, linewidth=0)
    if ticks:
        panel.set_xscale("log")
        panel.set_xticks(list(ticks.values()), list(ticks))
        panel.minorticks_off()
    else:
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    panel.set_xlabel(axis)
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(axis="y", alpha=0.25)
    return _as_svg(figure)


def _as_svg(figure: Figure) -> bytes:
    drawing = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "font.family": "sans-serif"}):
        figure.savefig(drawing, format="svg", metadata={"Date": None, "Creator": None})
    return drawing.getvalue()
