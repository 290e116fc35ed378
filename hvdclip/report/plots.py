"""Which lines the report draws of scores: against the shots, and against the training step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hvdclip.report import charts
from hvdclip.report.history import History

if TYPE_CHECKING:
    from hvdclip.evaluation.comparison import Row, Table

# Of an evaluation during training, the first of these that it has is drawn.
_OF_RUNS = ("lp_acc1", "zeroshot_acc1", "map", "zeroshot_mean_average_precision", "val_loss")


@dataclass(frozen=True)
class Plot:
    title: str
    svg: bytes
    legend: list[tuple[str, int]]
    """Each line's name, and the number of its colour and marker."""


def of_table(table: Table) -> Iterator[Plot]:
    """A model has the same colour in all of them."""
    names = list(dict.fromkeys(map(_name, table.rows)))
    scored = {x: [row for row in table.rows if x in row.scores] for x in table.metrics[:2]}
    for metric, rows in scored.items():
        if len({row.shots for row in rows}) > 1:
            yield _against_shots(rows, metric, names)
    for shots in dict.fromkeys(row.shots for row in table.rows):
        for metric, rows in scored.items():
            rows = [row for row in rows if row.shots == shots]
            if len({row.step for row in rows} - {None}) > 1:
                yield _against_steps(rows, metric, names)


def _against_shots(rows: Sequence[Row], metric: str, names: list[str]) -> Plot:
    """A run is drawn at the last of those steps that have the most points."""
    counts = sorted({row.shots for row in rows if isinstance(row.shots, int)})
    ticks = {str(x): float(x) for x in counts}
    if any(row.shots == "all" for row in rows):
        ticks["all"] = 3.0 * counts[-1]
    points = Counter((_name(row), row.step or 0) for row in rows)
    chosen = dict(sorted(points, key=lambda x: (points[x], x[1])))
    lines = defaultdict(list)
    for row in (x for x in rows if (x.step or 0) == chosen[_name(x)]):
        name = _name(row) + (f", step {row.step}" if row.step else "")
        lines[name, names.index(_name(row))].append(_point(ticks[str(row.shots)], row, metric))
    return _plot(f"{metric} by shots", lines, "samples of each class", ticks)


def _against_steps(rows: Sequence[Row], metric: str, names: list[str]) -> Plot:
    """A model without steps is a level line, as a baseline."""
    lines = defaultdict(list)
    for row in rows:
        lines[_name(row), names.index(_name(row))].append(_point(row.step, row, metric))
    shots = f", {rows[0].shots}-shot" if isinstance(rows[0].shots, int) else ""
    return _plot(f"{metric} by step{shots}", lines, "training step")


def of_runs(histories: Sequence[History]) -> list[Plot]:
    """One for each metric, in which named sets and runs stand side by side."""
    by_metric: dict[str, dict[str, list[charts.Point]]] = defaultdict(lambda: defaultdict(list))
    for history in histories:
        for evaluator, by_step in history.results.items():
            name = f"{history.label}: {evaluator}" if len(histories) > 1 else evaluator
            for step, metrics in by_step.items():
                own = {key.rpartition("/")[2]: x for key, x in metrics.items() if x is not None}
                if metric := next((x for x in _OF_RUNS if x in own), None):
                    by_metric[metric][name].append(charts.Point(step, own[metric]))
    return [
        _plot(f"{metric} by step", {(x, n): lines[x] for n, x in enumerate(lines)}, "training step")
        for metric, lines in by_metric.items()
        if any(len(points) > 1 for points in lines.values())
    ]


def _name(row: Row) -> str:
    return f"{row.model} {row.settings}".strip()


def _point(x: float | None, row: Row, metric: str) -> charts.Point:
    score = row.scores[metric]
    return charts.Point(x, score.value, score.low, score.high)


def _plot(
    title: str,
    lines: dict[tuple[str, int], list[charts.Point]],
    axis: str,
    ticks: dict[str, float] | None = None,
) -> Plot:
    numbered = {number: points for (_, number), points in lines.items()}
    return Plot(title, charts.scores(numbered, axis, ticks), list(lines))
